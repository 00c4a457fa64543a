"""How the searches for near-duplicates cut signatures into bands, and share them among jobs."""

from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.plan.model import Plan


def band_width(similarity: float) -> int:
    """Narrower bands find less similar pairs, at the price of more candidates to check."""
    return 8 if similarity >= 0.8 else 7 if similarity >= 0.75 else 5 if similarity >= 0.65 else 4


def searches(plan: Plan, kind: str) -> dict[str, float]:
    """The searches that the steps `near` or `past` make, each with its threshold.

    `band` compares the documents with each other, and `past` with all that a continued bundle has
    used. `held` compares them with its held-out texts alone, if those had a lower threshold.
    """
    near, least = plan.config.sample.near, plan.least_similarity
    if kind == "near":
        return {"band": near.similarity} if near else {}
    found = {"past": near.similarity} if near and plan.continued else {}
    if least and not (near and least == near.similarity):
        found["held"] = least
    return found


def bands_by_job(plan: Plan, kind: str, similarity: float | None = None) -> dict[str, list[int]]:
    """A small run takes one job, and a large one a job for each band of its widest search."""
    if (least := min(searches(plan, kind).values(), default=None)) is None:
        return {}
    parts = 1 + sum(source.parts - 1 for source in plan.sources.values())
    jobs = min(SIGNATURE_BYTES // band_width(least), parts)
    bands = SIGNATURE_BYTES // band_width(similarity or least)
    return {f"{job:02d}": list(range(job, bands, jobs)) for job in range(jobs)}
