"""Uses a sandbox through E2B's own SDK. Nothing here knows of nodeagent.

Start `nodeagent gateway`, and set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY as docs/e2b.md says.
"""

from e2b import Sandbox

with Sandbox.create(timeout=60, metadata={"customer": "acme"}) as sandbox:
    sandbox.files.write("sales.csv", "pear,3\napple,4\n")
    total = sandbox.commands.run("awk -F, '{ sum += $2 } END { print sum }' sales.csv | tee total")
    print("sold:", total.stdout, end="")

    sorter = sandbox.commands.run("sort", background=True, stdin=True)
    sorter.send_stdin("pear\napple\n")
    sorter.close_stdin()
    print("sorted:", sorter.wait().stdout.split())

    sandbox.pause()
    print("state:", sandbox.get_info().state)
    resumed = Sandbox.connect(sandbox.sandbox_id)
    print("kept:", resumed.files.read("/home/user/total"), end="")
