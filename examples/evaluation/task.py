"""An Inspect task in which a model mends a script, with one sandbox for each sample.

inspect eval examples/evaluation/task.py
inspect eval examples/evaluation/task.py -T scripted=false --model PROVIDER/MODEL

The first needs no key: it has Inspect's mock model, which knows the fix for only one of the two.
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

MOCK = "mockllm/model"
SAMPLES = [
    Sample(
        id="sum",
        input="`python3 job.py` should print the sum of the numbers in `data`. Mend it.",
        files={"job.py": "print(max(map(int, open('data'))))\n"},
        setup="seq 10 > data",
        target="55",
    ),
    Sample(
        id="count",
        input="`python3 job.py` should print the number of lines in `data`. Mend it.",
        files={"job.py": "print(len(open('data').read()))\n"},
        setup="seq 10 > data",
        target="10",
    ),
]


@scorer(metrics=[accuracy()])
def prints_the_target() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        printed = (await sandbox().exec(["python3", "job.py"], timeout=30)).stdout.strip()
        return Score(value=CORRECT if printed == target.text else INCORRECT, answer=printed)

    return score


def scripted_reply(messages: list[ChatMessage], *_: object) -> ModelOutput:
    if messages[-1].role == "user":
        reply = ModelOutput.for_tool_call(MOCK, "bash", {"command": "sed -i s/max/sum/ job.py"})
    else:
        reply = ModelOutput.from_content(MOCK, "It is mended.")
    reply.usage = ModelUsage()  # Or Inspect would download a tokenizer, to count.
    return reply


@task
def mend(scripted: bool = True) -> Task:
    return Task(
        dataset=SAMPLES,
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=prints_the_target(),
        sandbox="nodeagent",
        model=get_model(MOCK, custom_outputs=scripted_reply) if scripted else None,
    )
