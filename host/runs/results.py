"""What becomes of the result that a run's body gives, once stops and the store have had their say."""

from msgspec.structs import replace

from retinue.protocol import RunEnded, RunResult
from retinue.runs.cancel_scope import MOVED, SUSPENDED, Stop
from retinue.stores.base import ClaimLost, StoreUnreachable, TranscriptError
from retinue.transcript.transcript import Transcript

NO_PROMPT = RunResult(
    "failed", reason="no-prompt", detail="there is no prompt, and no conversation to go on with"
)


def stopped_by(cause: Stop, result: RunResult) -> RunResult:
    if cause.reason in (SUSPENDED, MOVED):
        return replace(result, outcome="cancelled", reason=SUSPENDED, detail=cause.detail, output=None)
    if cause.reason and result.outcome == "cancelled":
        return replace(result, outcome="failed", reason=cause.reason, detail=cause.detail)
    return result


def unsaved(result: RunResult, transcript: Transcript, error: TranscriptError) -> RunResult:
    """Amends the result of a run whose last records the store has failed to take."""
    assert transcript.writer is not None
    if result.outcome == "completed" and transcript.history.length:  # the conversation itself is lost
        if not isinstance(error, StoreUnreachable | ClaimLost) or transcript.writer.closed:
            return replace(result, outcome="failed", reason="transcript-error", detail=str(error))
        return replace(result, outcome="cancelled", reason=SUSPENDED, detail=str(error), spent=None)
    if isinstance(error, ClaimLost) and result.reason == SUSPENDED:
        return replace(result, spent=None)  # the run's next holder reports it
    return result


def is_cut_off(result: RunResult) -> bool:
    """Whether the store suspended the run, by an outage or a lost claim. Only then is there a `detail`."""
    return result.reason == SUSPENDED and result.detail is not None


def terminal_of(result: RunResult) -> RunEnded:
    return RunEnded(result.outcome, result.text, result.reason, result.spent, result.detail)
