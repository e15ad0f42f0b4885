"""The Jinja configuration of every HTML page."""

import jinja2


def create_template_environment(package: str) -> jinja2.Environment:
    """Return an environment for `package`'s templates/ directory. It escapes values and rejects undefined names."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
