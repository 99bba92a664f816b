"""A node with two teams, `red` and `blue`, each of which has a caller of its own."""

from tests.conftest import CONFIG
from tests.governance.test_identity import TlsNode

_OWN = ["read", "launch", "govern"]


def teams_config(red=(), blue=()):
    """The arguments are the teams' quotas."""
    quotas = {"red": dict(red), "blue": dict(blue)}
    return {
        "teams": {name: {"agents": [f"{name}-*"], "quota": each} for name, each in quotas.items()},
        "callers": [
            *({"identity": f"{name}.test", "permissions": _OWN, "team": name} for name in quotas),
            {"identity": "observer.test", "permissions": ["observe"]},
        ],
    }


class TeamsNode(TlsNode):
    def __init__(self, root, red=(), blue=(), **more):
        super().__init__(root, **CONFIG | teams_config(red, blue) | more)

    def start(self):
        super().start()
        self.red, self.blue = self.as_caller("red.test"), self.as_caller("blue.test")

    def close(self):
        self.red.close()
        self.blue.close()
        super().close()

    def use_of(self, team):
        return next(each for each in self.client.describe().teams if each.name == team)
