"""What `--link` would save, and what it would cost in speed."""

from typing import Any

from h5convert.execute.linking import with_links
from h5convert.layouts.advice import Suggestion
from h5convert.model.options import Options


def if_linked(suggestion: Suggestion) -> dict[str, Any]:
    plan = with_links(suggestion.plan, Options(suggestion.selector, link=True))
    assert plan.manifest.links
    links = {name: column.link for name, column in plan.manifest.fields.items() if column.link}
    filters = {
        each.short_name: None for link in links.values() for storing in link.storings for each in storing.filters
    }
    speed = "it loads about as fast as npy shards"
    if filters:
        speed = f"each read undoes {' and '.join(filters)}, so it loads several times slower than npy shards"
    return {
        "linked": list(links),
        "copied": plan.manifest.links.copied,
        "saved_bytes": round(suggestion.scale * sum(link.nbytes for link in links.values())),
        "speed": speed,
    }
