"""Ends a template's loops where the rest of their turns could change nothing.

Templates are written without `break`, so they search with a flag and run on to the end. Gemma 4's
and gpt-oss's do so for each message, which costs the square of a conversation's length.
"""

from jinja2 import nodes

_LAZY = {"items", "map", "reject", "rejectattr", "reverse", "select", "selectattr", "unique"}
_READERS = {"get", "startswith", "endswith", "strip", "lower"}


def add_early_exits(template: nodes.Template) -> None:
    lazy = {  # What a loop leaves of such an iterator could be read later.
        name
        for each in template.find_all(nodes.Assign)
        if isinstance(each.node, nodes.Filter) and each.node.name in _LAZY
        for name in _names(each.target)
    }
    for loop in list(template.find_all(nodes.For)):
        match loop:
            case nodes.For(iter=nodes.Name(name=name)) if name in lazy:
                pass
            case nodes.For(body=[nodes.If() as branch], else_=[], test=None, recursive=False):
                _add_exit(branch, {"loop", *_names(loop.target)})


def _add_exit(branch: nodes.If, varying: set[str]) -> None:
    """`branch` is the whole of a loop's body, and `varying` has the names that each turn sets."""
    leave, alone = nodes.Break(lineno=branch.lineno), not (branch.elif_ or branch.else_)
    match branch.test.node if isinstance(branch.test, nodes.Not) else branch.test:
        # A turn that only reads a flag leaves it as it is for the next.
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in varying:
            if not branch.body:
                branch.body = [leave]
            elif alone:
                branch.else_ = [leave]
    match branch.body:
        # All that a later turn could do is to set the same flag again.
        case [nodes.Assign(target=nodes.NSRef(name=name), node=nodes.Const())]:
            if alone and name not in varying and _only_reads(branch.test):
                branch.body.append(leave)


def _only_reads(test: nodes.Node) -> bool:
    """A macro could count its calls in a namespace."""
    calls = (x.node for x in (test, *test.find_all(nodes.Call)) if isinstance(x, nodes.Call))
    return all(isinstance(called, nodes.Getattr) and called.attr in _READERS for called in calls)


def _names(target: nodes.Node) -> set[str]:
    return {
        node.name for node in (target, *target.find_all(nodes.Name)) if isinstance(node, nodes.Name)
    }
