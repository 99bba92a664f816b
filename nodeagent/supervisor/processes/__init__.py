"""This package has the supervisor's ends of the launcher and of each sandbox's init.

launcher_link.py     starts processes through the launcher, and learns of their ends
descriptor_store.py  has the launcher's parent hold the descriptors that are seldom used
listening.py         takes the messages of those two
remedies.py          turns a step that failed in the launcher into an error with a remedy
interpreter.py       the command line of another of nodeagent's Python processes
init_link.py         requests to a sandbox's init, and its events
init_program.py      init's executable
"""
