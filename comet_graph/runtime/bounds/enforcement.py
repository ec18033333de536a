"""Acts on an audit: tightens bounds, or gives edges up, until a graph's gradient passes."""

import statistics
import warnings
from collections.abc import Collection, Sequence

from comet_graph.errors import CometWarning
from comet_graph.runtime.bounds.audit import Sketches, Trial, Verdict, exactly, showing_signal, spoilers, tightening
from comet_graph.runtime.bounds.manager import Manager

_MOST_ATTEMPTS = 6
_FAR_OVER = 3  # a smaller load is a prediction that was a little off, which needs no word
_CLEAR = 0.1  # a share that a gradient with no signal doesn't show by chance
_FAR_UNDER = 0.1  # twice the bounds would still pass


def enforce(
    manager: Manager, edges: Sequence[str], trial: Trial, weights: Collection[str], expects_zeros: bool
) -> None:
    """Afterwards `trial((), {})` gives a gradient that has passed. Sketches that aren't of `weights` are inputs'."""
    audits, changed = manager.audits, list[str]()
    for attempt in range(_MOST_ATTEMPTS):
        if not (edges := [name for name in edges if manager.is_free(name)]):
            break
        first = trial((), {})
        if guilty := _shared_fault(manager, edges, trial, first, expects_zeros):
            factors = dict.fromkeys(guilty, 0.0)
        elif not all(sketch.is_finite for sketch in first.values()):
            return  # plain PyTorch's is no better
        else:
            second = trial(edges, {})
            verdict = _judged(manager, edges, trial, weights, first, second)
            if verdict.load <= 1:
                audits.measured |= {name: share for name, share in verdict.shares.items() if share < _CLEAR}
                if verdict.load < _FAR_UNDER and not attempt and not audits.limits.keys().isdisjoint(edges):
                    audits.sizes.clear()  # the data that called for these limits is news again
                    audits.limits |= {name: 2 * audits.limits[name] for name in edges if name in audits.limits}
                break
            factors = tightening(trial, edges, verdict, first, second)
        if guilty or verdict.load > _FAR_OVER or attempt > 1:
            changed += factors
        manager.tighten(factors)
    else:
        manager.tighten(dict.fromkeys(edges, 0.0))
    if changed and not audits.has_warned:
        audits.has_warned = True
        warnings.warn(
            f"The error in {changed[0]!r} made a gradient too noisy, so that step was done again. Such values are now "
            "stored more finely or exactly, which takes more memory. comet_graph.report(net) lists their bounds.",
            CometWarning,
            stacklevel=1,
        )


def _judged(manager: Manager, edges: Sequence[str], trial: Trial, weights: Collection[str], *ends: Sketches) -> Verdict:
    audits, known, (first, second) = manager.audits, manager.noise.spreads, ends
    usual = statistics.median(known.values() or [1.0])
    spreads = {name: known.get(name, usual) if name in weights else 1.0 for name in first}
    spreads |= {name: spreads[name] / manager.noise.magnification for name in first if not first[name].is_vector}
    verdict = Verdict(first, second, spreads, manager.policy.noise_share, audits.measured)
    if not (unknown := set(verdict.excused) - audits.zeros):
        return verdict
    real = showing_signal(trial, edges, unknown)
    audits.zeros |= unknown - real
    audits.measured |= dict.fromkeys(real, 1.0)
    return Verdict(first, second, spreads, manager.policy.noise_share, audits.measured)


def _shared_fault(
    manager: Manager, edges: Sequence[str], trial: Trial, first: Sketches, expects_zeros: bool
) -> Sequence[str]:
    """The edges that make a gradient infinite or all zero under any dither."""
    broken = [name for name, sketch in first.items() if not sketch.is_finite]
    if broken:
        guilty = spoilers(trial, edges, lambda found: any(found[name].is_finite for name in broken))
        return guilty or (edges if any(x.is_finite for k, x in exactly(trial, edges).items() if k in broken) else ())
    zeros = [name for name, sketch in first.items() if not sketch.energy and name not in manager.audits.zeros]
    if expects_zeros or not zeros:
        return ()
    guilty = spoilers(trial, edges, lambda found: any(found[name].energy for name in zeros))
    if not guilty:
        manager.audits.zeros.update(zeros)
    return guilty
