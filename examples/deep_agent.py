"""A deep agent that works in a sandbox: it writes a script, runs it, mends it and runs it again.

python examples/deep_agent.py [PROVIDER:MODEL]

With no model, a script of tool calls stands in for one, so it needs no key.
"""

import sys
from typing import Any, Self

from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from nodeagent import Client
from nodeagent.integrations.deepagents import NodeagentSandbox

JOB = "/workspace/total.py"
CALLS = [
    ("write_file", {"file_path": JOB, "content": "print(sum(open('sales.txt')))\n"}),
    ("execute", {"command": "python total.py 2>&1 | tail -n 1"}),
    ("edit_file", {"file_path": JOB, "old_string": "open(", "new_string": "int(n) for n in open("}),
    ("execute", {"command": "python total.py | tee total.txt"}),
]


class ScriptedModel(GenericFakeChatModel):
    """This model gives its `messages` in turn, whatever it is asked."""

    def bind_tools(self, *_: Any, **__: Any) -> Self:
        return self


def scripted_model() -> ScriptedModel:
    replies = [
        AIMessage("", tool_calls=[{"id": str(number), "name": name, "args": arguments}])
        for number, (name, arguments) in enumerate(CALLS)
    ]
    return ScriptedModel(messages=iter([*replies, AIMessage("It is in total.txt.")]))


def main() -> None:
    with Client() as node, node.launch(spec={"idle_timeout": "1h"}) as sandbox:
        sandbox.files.write("sales.txt", "30\n45\n80\n")
        agent = create_deep_agent(
            model=sys.argv[1] if sys.argv[1:] else scripted_model(),
            system_prompt="Work in /workspace.",
            backend=CompositeBackend(NodeagentSandbox(sandbox), {}, artifacts_root="/tmp"),
        )
        result = agent.invoke({"messages": "Write the total of sales.txt to total.txt."})
        for message in result["messages"]:
            if message.type == "tool":
                print(f"{message.name}: {message.text.splitlines()[0]}")
        print("total.txt:", sandbox.files.read("total.txt").decode().strip())


if __name__ == "__main__":
    main()
