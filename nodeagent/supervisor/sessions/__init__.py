"""Sessions: turns of a harness, and their common record in the OpenResponses format.

    sessions.py    what the API can ask for
    starting.py    starts a turn, with launch.py (its workload) and endpoint.py (its model)
    turn.py        a running turn; transcript.py makes its harness's output into rows
    record.py      a turn's files, and how its rows read as a Response and as events
    items.py       OpenResponses items; responses.py has the Response and the events
    handover.py    the turns that a harness has not seen
    harnesses/     one adapter for each kind of harness

The supervisor reads a harness's standard output, and nothing in its workspace or home.
"""
