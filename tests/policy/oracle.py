"""The plain way to judge is to read every rule in order. Compiled rules must agree with it."""

import fnmatch
import itertools
import re

from msgspec.structs import replace

from nodeagent.model.hosts import as_address, join_port, split_port
from nodeagent.model.status import Cause, Decision, Verdict
from nodeagent.policy import paths
from nodeagent.policy.steps import finish

WEB = (80, 443)


def glob_matches(glob, path, loosely=False):
    if loosely:
        glob, path = glob.lower().removesuffix("/"), path.lower().removesuffix("/")
    forms = {glob, re.sub("%2[Ff]", "/", glob)}
    return any(_fits(form.split("/"), path.split("/"), loosely) for form in forms)


def _fits(parts, segments, loosely):
    if not parts:
        return not segments
    if parts[0] == "**":
        return any(_fits(parts[1:], segments[n:], loosely) for n in range(len(segments) + 1))
    texts = map(paths.decode_harmless, parts[0].split("*"))
    texts = map(str.lower, texts) if loosely else texts
    pattern = "*".join(re.sub(r"[\[?*]", r"[\g<0>]", text) for text in texts)
    fits = bool(segments) and fnmatch.fnmatchcase(segments[0], pattern)
    return fits and _fits(parts[1:], segments[1:], loosely)


def for_host(rules, host):
    for index, rule in enumerate(rules):
        name, port = split_port(rule.pattern)
        if name == host or (name[0] == "*" and host.endswith(name[1:]) and not as_address(host)):
            yield index, rule, port


def in_play(rules, host, port):
    found = []
    for index, rule, named in for_host(rules, host):
        if port == named if named else rule.deny or port in WEB:
            found.append((index, rule))
            if not rule.is_conditional:
                break
    return found


def allowed_ports(rules, host):
    named = {port for _, rule, port in for_host(rules, host) if rule.allow}
    return {port for each in named for port in ([each] if each else WEB)}


def judge_lookup(layers, host):
    ports = {port for layer in layers for port in allowed_ports(layer.rules, host)}
    verdicts = [judge_name(layers, host, port, host) for port in sorted(ports or {443})]
    return replace(max(verdicts, key=lambda each: each.allowed), port=0)


def judge_name(layers, host, port, shown=""):
    for layer in layers:
        found = in_play(layer.rules, host, port)
        deciding = (match for match in found if match[1].allow or not match[1].is_conditional)
        what = shown or join_port(host, port)
        if not found and allowed_ports(layer.rules, host):
            what += "; its rules are for other ports"
        if not (verdict := _verdict(layer.name, next(deciding, None), host, port, what)).allowed:
            break
    return verdict


def is_governed(layers, host, port):
    return any(rule.governs for each in layers for _, rule in in_play(each.rules, host, port))


def names_port(layers, host, port):
    last_rules = (in_play(layer.rules, host, port)[-1:] for layer in layers)
    return all(last and split_port(last[0][1].pattern)[1] for last in last_rules)


def judge_request(layers, host, port, request):
    verdict = judge_name(layers, host, port)
    for layer in layers:
        if verdict.allowed:
            verdict = _request(layer.name, in_play(layer.rules, host, port), host, port, request)
    return verdict


def _request(layer, found, host, port, request):
    if not any(rule.is_conditional for _, rule in found):
        return _verdict(layer, found[0], host, port, "")
    try:
        by_path = any(rule.paths for _, rule in found)
        readings = sorted(finish(paths.readings(request.path))) if by_path else [request.path]
    except ValueError as error:
        return Verdict.denial(host, port, f"the request cannot be judged: {error}")
    for method, path in itertools.product(request.methods, readings):
        match = next((each for each in found if _matches(each[1], method, path)), None)
        shown = path if len(path) <= 200 else path[:200] + "..."
        verdict = _verdict(layer, match, host, port, f"{method} {shown} on {join_port(host, port)}")
        if verdict.allowed and request.websocket and not match[1].websocket:
            reason = f"a WebSocket would escape the methods and paths; {verdict.reason} "
            cause = Cause.OUTER_LAYER if layer == "node" else Cause.WEBSOCKET
            verdict = Verdict.denial(host, port, reason + "needs `websocket: true`", cause)
        if not verdict.allowed:
            return replace(verdict, method=method, path=shown)
    return verdict


def _matches(rule, method, path):
    if rule.methods and method not in rule.methods:
        return False
    return not rule.paths or any(glob_matches(g, path, bool(rule.deny)) for g in rule.paths)


def _verdict(layer, match, host, port, what):
    whose = "" if layer == "request" else f"{layer} "
    if match is None:
        reason, cause = f"no {whose}rule allows {what}", Cause.NO_RULE
    else:
        reason, cause = f"{whose}rule egress[{match[0]}] ({str(match[1])[:300]})", Cause.DENY_RULE
        if match[1].allow:
            return Verdict(Decision.ALLOW, host, port, reason)
    return Verdict.denial(host, port, reason, Cause.OUTER_LAYER if layer == "node" else cause)


def first_shadowed(rules):
    """Returns the index of the first restricting rule that has no effect."""
    for index, rule in enumerate(rules):
        host, named = split_port(rule.pattern)
        for port in ([named] if named else WEB) if rule.allow and rule.governs else ():
            last, broad = in_play(rules, host, port)[-1]
            is_allowed_anyway = last != index and broad.allow and not broad.is_conditional
            if is_allowed_anyway and (last < index or not rule.websocket):
                return index
    return None


def idle_denials(rules):
    for index, rule in enumerate(rules):
        if rule.deny:
            host, named = split_port(rule.deny)
            last, broad = in_play(rules, host, named or 443)[-1]
            if last < index and broad.allow:
                yield f"egress[{index}] ({rule}) loses to egress[{last}] ({broad}); move it up"
