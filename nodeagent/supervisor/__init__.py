"""The supervisor is the process that serves the API, and decides what every sandbox may do.

Each part imports only from the rows below its own, and import-linter holds it to that.

    main.py                        sets up the process, starts the launcher, and handles signals
    startup.py, logs.py            make the parts and wire them together; format the log
    startup_data.py                makes those that deal with saved files and agents' data
    api/                           has the gRPC services, authorization and metrics
    agent_data/                    serves, exports, purges and expires what agents keep
    governance/, sessions/         apply policies, reloads and halts; run the turns of harnesses
    snapshots/                     saves sandboxes' files, as snapshots and by hibernation
    node/                          launches, admits, pools and remembers all sandboxes
    sandbox/                       runs one sandbox: its states, commands, files and output
    images/                        imports and pulls images, and unpacks their layers
    guards/, review/               look after hidden and protected paths; keep held changes
    settings.py                    holds the config that is in force
    egress/, storage/, planning/   talk to the proxy; use the volume; turn a request into a plan
    backends/                      build a plan into a jail
    processes/, audit/, cgroups/   talk to the launcher; keep the audit trail; set and read caps
    volume_steps.py                runs a long scan of the volume in short steps
    volume/, fair_share.py         know the files that are stored; share the supervisor's time
"""
