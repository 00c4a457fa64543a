"""How the searches for near-duplicates cut signatures into bands, and share them among jobs."""

from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.plan.model import Plan


def band_width(similarity: float) -> int:
    """Narrower bands find less similar pairs, at the price of more candidates to check."""
    return 8 if similarity >= 0.8 else 7 if similarity >= 0.75 else 5 if similarity >= 0.65 else 4


def searches(plan: Plan) -> dict[str, float]:
    """Each search, with its threshold.

    `band` compares the documents with each other, and `past` with all that a continued bundle has
    used. `held` compares them with its held-out texts alone, if those had a lower threshold.
    """
    near, least = plan.config.sample.near, plan.least_similarity
    found = {"band": near.similarity} if near else {}
    if near and plan.continued:
        found["past"] = near.similarity
    if least and least != found.get("band"):
        found["held"] = least
    return found


def bands_by_job(plan: Plan, similarity: float | None = None) -> dict[str, list[int]]:
    """A small run takes one job, and a large one a job for each band of its widest search."""
    if (least := plan.least_similarity) is None:
        return {}
    parts = 1 + sum(source.parts - 1 for source in plan.sources.values())
    jobs = min(SIGNATURE_BYTES // band_width(least), parts)
    bands = SIGNATURE_BYTES // band_width(similarity or least)
    return {f"{job:02d}": list(range(job, bands, jobs)) for job in range(jobs)}
