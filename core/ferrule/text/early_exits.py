"""Ends a template's loops where the rest of their turns could change nothing.

Templates are written without `break`, so they search with a flag and run on to the end. Gemma 4's
and gpt-oss's do so for each message, which costs the square of a conversation's length.
"""

from jinja2 import nodes


def add_early_exits(template: nodes.Template) -> None:
    for loop in list(template.find_all(nodes.For)):
        match loop:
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
            if alone and name not in varying:
                branch.body.append(leave)


def _names(target: nodes.Node) -> set[str]:
    return {
        node.name for node in (target, *target.find_all(nodes.Name)) if isinstance(node, nodes.Name)
    }
