"""An ordinary user with another name than `agent`, and so with another home."""

import pytest

from nodeagent.model import errors


def test_the_home_follows_the_name_and_is_saved_as_any_home_is(everywhere):
    client, spec = everywhere.client, {"user_name": "ada", "hibernate": True}
    box = client.launch(spec=spec)
    said = box.shell("echo $(id -un) $(id -gn) $USER ~ ~ada /home/* $(stat -c %a ~); echo 1 >~/a")
    assert said.stdout == b"ada ada ada /home/ada /home/ada /home/ada 755\n"
    box.hibernate()
    assert box.files.read("~/a") == b"1\n"
    assert [each.path for each in box.diff()] == ["/home/ada/a"]
    box.snapshot("named")
    assert everywhere.out("cat /home/agent/a", {"snapshot": "named"}) == "1"


def test_a_later_policy_does_not_move_the_home_of_a_sandbox_that_wakes(node, agent):
    box = node.client.launch(spec={"hibernate": True}, agent=agent)
    box.hibernate()
    node.client.set_agent(agent, {"user_name": "ada"})
    assert box.shell("echo ~").stdout == b"/home/agent\n"
    assert node.client.plan(agent=agent).env["HOME"] == "/home/ada"


@pytest.mark.parametrize(
    ("spec", "session"),
    [
        ({"user_name": "root"}, ""),
        ({"user_name": "a:b"}, ""),
        ({"user_name": "../etc"}, ""),
        ({"user_name": "ada", "user": "root", "image": "small"}, ""),
        ({"user_name": "ada"}, "chat"),
    ],
)
def test_a_name_that_cannot_be_had_is_refused(node, agent, spec, session):
    assert node.client.plan(spec={"user_name": "ada"}, agent=agent).env["HOME"] == "/home/ada"
    with pytest.raises(errors.InvalidInputError, match="user_name"):
        node.client.plan(spec=spec, agent=agent, session=session)
