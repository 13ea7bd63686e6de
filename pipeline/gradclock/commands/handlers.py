"""What a worker does for each request, and what each failure there means for a case."""

from bdb import BdbQuit
from typing import Any

from gradclock import devices, quantities
from gradclock.errors import BadInput, Skipped, Unsupported, Wrong, summary
from gradclock.methods.reasons import fault, is_fault, why_not
from gradclock.profiler import survey
from gradclock.profiler.memory.forecast import Forecast
from gradclock.profiler.ranks import traces
from gradclock.profiler.requests import Diagnose, ExplainExhaustion, ExplainTrace, FindLoopInVmap
from gradclock.profiler.traces import stored
from gradclock.results.outcomes import Role, Status
from gradclock.runner import sandbox
from gradclock.runner.cases import PlannedCase
from gradclock.runner.factories import inspection, preloading
from gradclock.runner.factories.timed import TimedCase
from gradclock.runner.gradients import compare, variants
from gradclock.runner.loops import limits
from gradclock.runner.loops.stepping import Checking, Stepping, rush
from gradclock.runner.workers import heap, requests
from gradclock.runner.workers.requests import Failure
from gradclock.torch_ext.frames import located, origin, user_frames

_cases: dict[tuple[int, Role], TimedCase] = {}
_timed: list[Stepping] = []  # at most one of these two, as a script keeps its process
_checked: list[Checking] = []


def answer(request: requests.Request[Any]) -> object:
    try:
        try:
            return handle(request)
        finally:
            sandbox.require_nothing_refused()
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        planned = request.slot.planned if isinstance(request, requests.CaseRequest) else None
        failure = failure_of(error, planned)
        frames = "" if "Traceback" in failure.reason else user_frames(error)
        hint = (
            " To stop at a breakpoint, add debug=true."
            if isinstance(origin(error), BdbQuit)
            else ""
        )
        return Failure(failure.status, failure.reason + hint, details=frames)


def handle(request: requests.Request[Any]) -> object:
    match request:
        case requests.TakeInventory():
            return inspection.inventory()
        case requests.Preload():
            return preloading.preload(request)
        case requests.InspectWorkload():
            return inspection.inspect(request)
        case requests.CompareVariants(first, others):
            return variants.outcomes(first, others)
        case Diagnose():
            return survey.survey(request)
        case ExplainExhaustion():
            return survey.exhaustion(request)
        case ExplainTrace(path):
            return traces.explain(path) if path.is_dir() else stored.explain(path)
        case FindLoopInVmap(planned):
            return survey.loops_in_vmap(planned)
        case requests.BeginCheck():
            _checked.append(Checking(request))
            return _checked[0].begin()
        case requests.Lead():
            return _checked[0].lead(request)
        case requests.Follow(file):
            return _checked[0].follow(file)
        case requests.BeginLoop():
            _timed.append(Stepping(request))
            return _timed[0].begin()
        case requests.TakeSteps(count, by_phase, lead_in):
            return _timed[0].take(count, by_phase, lead_in)
        case requests.TimeCollections():
            return _timed[0].full_collections_s()
        case requests.ReachPeak():
            return _timed[0].reach_peak(request)
        case requests.FollowGrowth(seconds):
            [loop] = _timed
            named = loop.factory.variables if loop.factory else tuple
            return Forecast(loop.steps, named, seconds).follow()
        case requests.RushToEnd():
            return rush(request)
        case requests.Prepare(slot):
            limits.apply(slot.planned)
            _cases[slot.key] = TimedCase(request)
    assert isinstance(request, requests.CaseRequest)
    timed = _cases.pop(request.slot.key)  # one that fails frees its memory
    reply = _on_case(timed, request)
    timed.rest()
    _cases[request.slot.key] = timed
    return reply


def _on_case(timed: TimedCase, request: requests.CaseRequest[Any]) -> object:
    match request:
        case requests.Prepare(verify=verify):
            return timed.prepare(verify)
        case requests.Export(slot, float64):
            compare.export(slot.planned, timed.scratch, float64)
        case requests.Match(slot, float64):
            return compare.match(slot.planned, timed.scratch, float64)
        case requests.Settle():
            heap.settle()
        case requests.Calibrate(_, block_s):
            return timed.calibrate(block_s)
        case requests.Turn(_, calls, warm, tries, detail):
            return timed.turn(calls, warm, tries, detail)
        case requests.Series(_, calls, blocks):
            return timed.series(calls, blocks)
        case requests.Finish(_, verify):
            return timed.finish(verify)
    return None


def _is_a_choice(planned: PlannedCase) -> bool:
    """Whether the case runs the model in another way than the user's own code does."""
    method, case = planned.method, planned.case
    if method.is_own:
        return method.compile or method.graph
    as_built = planned.on_cpu and case.layout == case.precision == "as_built"
    return not as_built or method.name not in ("backward", "dataloader")


def failure_of(error: BaseException, planned: PlannedCase | None) -> Failure:
    if limits.is_out_of_memory(error):
        return Failure(
            Status.OUT_OF_MEMORY,
            f"{summary(error.__cause__ or error, 200).rstrip('.')}. Lower batch_size.",
        )
    if planned and (refusal := devices.named(planned.case.device).refusal(error)):
        return Failure(Status.SKIPPED, refusal)
    match error:
        case BadInput():
            return Failure(Status.CRASHED, str(error))
        case Skipped():
            return Failure(Status.SKIPPED, str(error))
        case Wrong():
            return Failure(Status.WRONG, f"{error.opening}: {error}.")
        case Unsupported():
            return Failure(Status.UNSUPPORTED, str(error))
    if is_fault(error):
        return Failure(Status.CRASHED, fault(error))
    if planned and _is_a_choice(planned):
        plain = quantities.kind(planned.case.quantity).baseline
        return Failure(Status.UNSUPPORTED, why_not(error, plain, planned.method.name))
    return Failure(Status.CRASHED, located(error))
