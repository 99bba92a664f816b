"""This package runs the turns of harnesses, and records them in the OpenResponses format.

    sessions.py   has all that the API can ask for
    starting.py   starts a turn; launch.py makes its workload, and endpoint.py checks its model
    inputs.py     checks a turn's input; prompts.py makes it into what a harness is given
    turn.py       runs a turn; harness_input.py feeds its harness, and turn_files.py stores it
    transcript.py makes a harness's output into rows; streaming.py, its text; approvals.py, its asks
    bounds.py     says how much a turn may produce
    record.py     knows a turn's files, and reads its rows as a Response; following.py, as events
    request_index.py   finds the turn that a request id started
    read_budget.py     bounds the memory of a team's readers
    items.py      makes OpenResponses items; responses.py makes the Response, and events.py events
    handover.py   tells a harness of the turns that it has not seen
    harnesses/    has one adapter for each kind of harness

The supervisor reads a harness's standard output, and reaches its files only through its sandbox.
"""
