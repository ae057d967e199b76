"""Decides what "auto" finds, since no test may depend on real times."""

from fp8comm.parallel.choosing.race import Race

_measure = Race.seconds
WINS, LOSES = (2.0, 1.0, 1.0), (1.0, 2.0, 2.0)


def script(monkeypatch, default=WINS, really_runs=False, **by_side):
    """Give each side these times: torch's, ours, and ours with `within_nodes`.

    Returns a list that gets each link that is raced.
    """
    raced = []

    def seconds(race, budget):
        raced.append(race._link)
        if really_runs:
            _measure(race, 0.0)
        return by_side.get(race._link.side, default)[: 1 + len(race._near_formats)]

    monkeypatch.setattr(Race, "seconds", seconds)
    return raced
