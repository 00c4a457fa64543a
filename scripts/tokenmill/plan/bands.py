"""How the search for near-duplicates cuts signatures into bands, and shares them among jobs."""

from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.plan.model import Plan


def band_width(similarity: float) -> int:
    """Narrower bands find less similar pairs, at the price of more candidates to check."""
    return 8 if similarity >= 0.8 else 7 if similarity >= 0.75 else 5 if similarity >= 0.65 else 4


def bands_by_job(plan: Plan) -> dict[str, list[int]]:
    """A small run takes one job, and a large one a job for each band."""
    if (settings := plan.config.sample.near) is None:
        return {}
    bands = SIGNATURE_BYTES // band_width(settings.similarity)
    jobs = min(bands, 1 + sum(source.parts - 1 for source in plan.sources.values()))
    return {f"{job:02d}": list(range(job, bands, jobs)) for job in range(jobs)}
