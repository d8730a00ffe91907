"""Decides which candidates to try, and which to keep. Every rank runs this, and comes to the same answer."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from math import ceil, isfinite
from time import monotonic
from typing import Any, NoReturn

import torch

from seqloom.device import backend_of
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine.hardware import Hardware, unsupported_reason
from seqloom.trainer.trial.agreement import Fingerprint, compare
from seqloom.trainer.trial.measure import Measurer
from seqloom.trainer.trial.micro_batch import MicroBatchProbe
from seqloom.trainer.trial.report import (
    DECIDED_KEYS,
    Candidate,
    Measurements,
    Report,
    Result,
    describe_setup,
    trial_key,
)
from seqloom.trainer.trial.worker import Failure, Worker
from seqloom.trainer.trial.workload import Workload
from seqloom.utils.console import say
from seqloom.utils.errors import SeqloomError

_MIN_GAIN = 1.03  # over a simpler candidate. Less may be noise
_MAX_SAVING = 0.5  # the share of a run's time that one more feature might save
_COMPILE_SECONDS = 45  # what compiling is expected to take, before it has been tried
_FP16_HEADROOM = 2  # other sentences have larger activations, and training changes them
_MIN_TIMEOUT_SECONDS = 90
_TIMEOUT_FACTOR = 10  # times what plain fp32 took
_LONGEST_TIMEOUT_MINUTES = 30  # if hardware.hang_minutes is 0


def run_trial(
    workload: Workload,
    hardware: Hardware,
    ranks: Ranks,
    recorded: Mapping[str, Any] | None = None,
    use_cache: bool = True,
) -> tuple[Hardware, str, Report]:
    """The chosen settings, and the report with its key. `recorded` has the reports of a run's earlier starts."""
    setup = describe_setup(hardware, ranks)
    key = trial_key(setup, workload, hardware, ranks)
    asked = {name: getattr(hardware.asked, name) for name in DECIDED_KEYS}
    report = Report.from_dict(recorded[key]) if recorded and key in recorded else None
    if report is None or not report.answers(asked):
        report = Report(setup, asked)
        cached = ranks.on_main(lambda: Measurements.read(key)) if use_cache else Measurements()
        worker = Worker(workload, ranks)
        try:
            Search(workload, hardware, ranks, worker, report, cached).run()
        finally:
            worker.stop()
        ranks.on_main(lambda: cached.write(key))
    return hardware.with_settings(**report.chosen), key, report


class Search:
    """Adds one feature at a time to the last candidate that agreed, whether or not that one was faster.

    On a GPU that waits for the host, mixed precision is slower until CUDA graphs come too.
    """

    def __init__(
        self, workload: Workload, hardware: Hardware, ranks: Ranks, worker: Worker, report: Report, cached: Measurements
    ) -> None:
        self._workload = workload
        self._hardware = hardware
        self._ranks = ranks
        self._worker = worker
        self._report = report
        self._cached = cached
        self._asked = report.asked
        self._plain = Candidate(backend_of(ranks.device).reference_device(ranks.device).type)
        self._reference: Fingerprint | None = None
        self._longest_timeout = 60 * (hardware.settings.hang_minutes or _LONGEST_TIMEOUT_MINUTES)
        self._plain_seconds = 0.0  # that starting a child and measuring plain fp32 took
        self._last_seconds = 0.0  # that measuring the last uncompiled candidate took

    def run(self) -> None:
        current = self._plain
        self._try(current)
        current = self._advance(current, ["device"], [replace(current, device=self._hardware.settings.device)])
        current = self._advance(current, ["precision", "attention"], self._first_kernels(current))
        if self._asked["cuda_graphs"]:
            current = self._advance(current, ["cuda_graphs"], [replace(current, cuda_graphs=True)])
        first_kernel = current.attention
        if self._asked["triton"]:
            current = self._advance(current, ["triton"], self._with_triton(current))
        # Where the Triton kernels are the fastest so far, they have fused all that the compiler would.
        fastest = self._fastest()
        is_fused = fastest is not None and fastest.candidate.triton
        if self._asked["compile"] is True or (self._asked["compile"] and not is_fused):
            compiled = replace(current, compile=True, attention=first_kernel)
            current = self._advance(current, ["compile"], [compiled, *self._without_graphs(compiled)])
        for rival in self._rivals(current):
            self._try(rival, optional=True)
        self._choose()

    def _first_kernels(self, current: Candidate) -> list[Candidate]:
        model = self._workload.config.model
        device = torch.device(current.device)
        halves = backend_of(device).half_precisions(device, model.d_model, model.d_ff)
        shared = [name for name in self._ranks.gather(halves)[0] if all(self._ranks.gather(name in halves))]
        precisions = self._choices("precision", [*shared, "fp32"])
        kernels = self._choices("attention", ["flash", "sdpa"])
        return [replace(current, precision=each, attention=kernel) for each in precisions for kernel in kernels]

    def _with_triton(self, current: Candidate) -> list[Candidate]:
        offered = [current.attention] if self._asked["compile"] is True else ["triton", current.attention]
        return [replace(current, triton=True, attention=kernel) for kernel in self._choices("attention", offered)]

    def _rivals(self, current: Candidate) -> list[Candidate]:
        """The other attention kernels. On several ranks also DDP, which overlaps the all-reduce as graphs do not."""
        offered = ["sdpa", "flex"] if self._asked["compile"] else ["sdpa"]
        if current.attention == "triton":
            offered = ["flash"]  # its larger tiles suit long sequences
        kernels = self._choices("attention", offered)
        rivals = [replace(current, attention=kernel) for kernel in kernels]
        return rivals + (self._without_graphs(current) if self._ranks.count > 1 else [])

    def _without_graphs(self, candidate: Candidate) -> list[Candidate]:
        return [replace(candidate, cuda_graphs=False)] if self._asked["cuda_graphs"] == "auto" else []

    def _choices(self, key: str, offered: list[str]) -> list[str]:
        return offered if self._asked[key] == "auto" else [self._asked[key]]

    def _advance(self, current: Candidate, keys: list[str], candidates: Iterable[Candidate]) -> Candidate:
        """The first of `candidates` that agrees, or else `current`. If the user named one of `keys`, one must."""
        named = [key for key in keys if self._asked[key] != "auto"]
        optional = not named and keys[0] in ("cuda_graphs", "triton", "compile")
        results = []
        for candidate in candidates:
            results.append(self._try(candidate, optional))
            if results[-1].agrees:
                return candidate
        if named:
            settings = " with ".join(f"hardware.{key}={str(self._asked[key]).lower()}" for key in named)
            self._fail(f"{settings} fails here: {results[-1].problem}. Leave it at `auto` to take what works")
        return current

    def _try(self, candidate: Candidate, optional: bool = False) -> Result:
        if known := _find(candidate, self._report.results):
            return known
        settings = self._hardware_for(candidate).settings
        for key in ("attention", "cuda_graphs", "triton", "compile"):
            if reason := unsupported_reason(key, self._workload.config.model, settings):
                return Result(candidate, reason)  # what was never on offer has no row
        result = _find(candidate, self._cached.results)
        if result is None and optional:
            result = self._too_costly(candidate)
        if result is None:
            result = self._measure(candidate, optional)
        self._report.results.append(result)
        if result.repeatable and result not in self._cached.results:
            self._cached.results.append(result)
        return result

    def _too_costly(self, candidate: Candidate) -> Result | None:
        cost = _COMPILE_SECONDS if candidate.needs_compiler else self._last_seconds
        if cost <= _MAX_SAVING * self._run_seconds():
            return None
        problem = f"not tried: a run of {ceil(self._run_seconds()):,} s is too short to repay it"
        return Result(candidate, problem, repeatable=False)

    def _measure(self, candidate: Candidate, optional: bool) -> Result:
        if self._ranks.is_main:
            say(f"Trying {candidate}")
        reference = self._plain_fingerprint()
        if problem := self._fp16_problem(candidate, reference):
            return Result(candidate, problem, repeatable=False)
        began = monotonic()
        result = Result(candidate)
        timeout = self._timeout_for(candidate, optional)
        try:
            found = reference
            if candidate != self._plain:
                found = self._worker.call(Measurer.fingerprint, self._hardware_for(candidate), timeout)
            result = self._judge(candidate, found, reference)
            if result.agrees:
                speed = self._probe(candidate, timeout).tokens_per_second()
                result = replace(result, tokens_per_s=self._ranks.gather(speed)[0])
        except Failure as failure:
            still_agrees = result.agrees and failure.out_of_memory
            result = replace(result, problem=failure.cause, agrees=still_agrees, repeatable=False)
        seconds = self._ranks.gather(monotonic() - began)[0]
        if candidate == self._plain:
            self._plain_seconds += seconds
        if not candidate.needs_compiler:
            self._last_seconds = seconds
        return result

    def _timeout_for(self, candidate: Candidate, optional: bool) -> float:
        """Compiling that nobody asked for ends when it could no longer repay its time."""
        if candidate == self._plain or (candidate.needs_compiler and not optional):
            return self._longest_timeout
        timeout = _MIN_TIMEOUT_SECONDS + _TIMEOUT_FACTOR * self._plain_seconds
        if candidate.needs_compiler:
            timeout += _MAX_SAVING * self._run_seconds()
        return min(timeout, self._longest_timeout)

    def _plain_fingerprint(self) -> Fingerprint:
        if self._reference is None:
            began = monotonic()
            try:
                hardware = self._hardware_for(self._plain)
                self._reference = self._worker.call(Measurer.fingerprint, hardware, self._longest_timeout)
            except Failure as failure:
                remedy = "raise hardware.strategy" if failure.out_of_memory else "run `seqloom doctor`"
                self._fail(
                    f"the trial cannot run plain fp32: {failure.cause}. "
                    f"To mend it, {remedy}; hardware.trial=false trains without the trial"
                )
            self._plain_seconds = self._ranks.gather(monotonic() - began)[0]
        return self._reference

    def _fp16_problem(self, candidate: Candidate, reference: Fingerprint) -> str | None:
        largest = max(self._ranks.gather((reference.trained or reference).largest_activation))
        limit = torch.finfo(torch.float16).max
        headroom = _FP16_HEADROOM if self._asked["precision"] == "auto" else 1
        if candidate.precision == "fp16" and largest * headroom > limit:
            return f"activations reach {largest:,.0f}, and fp16 ends at {limit:,.0f}"
        return None

    def _judge(self, candidate: Candidate, found: Fingerprint, reference: Fingerprint) -> Result:
        agreements = self._ranks.gather(compare(found, reference, candidate.precision))
        faulty = {rank: each.problem for rank, each in enumerate(agreements) if each.problem}
        problem = None
        if faulty:
            rank = max(faulty, key=lambda rank: agreements[rank].gradient_error)
            problem = faulty[rank] if self._ranks.count == 1 else f"{faulty[rank]} (rank {rank})"
        error = max(each.gradient_error for each in agreements)
        return Result(
            candidate,
            problem,
            gradient_error=error if isfinite(error) else None,
            compile_seconds=max(self._ranks.gather(found.seconds)) if candidate.needs_compiler else 0.0,
            agrees=not problem,
        )

    def _choose(self) -> None:
        """Chooses the fastest candidate for which some micro-batch size fits."""
        results = self._report.results
        while best := self._fastest():
            try:
                micro_tokens = self._largest_micro_batch(best.candidate)
            except Failure as failure:
                results[results.index(best)] = replace(best, problem=failure.cause)
            else:
                self._report.chosen = asdict(best.candidate) | {"micro_tokens": micro_tokens}
                self._explain_losers(best)
                return
        problem = [each.problem for each in results if each.agrees and self._is_as_asked(each.candidate)][-1:]
        self._fail(
            f"no candidate of the trial can train ({problem[0] if problem else 'none agrees'}). "
            "If memory is short, lower hardware.micro_tokens or raise hardware.strategy"
        )

    def _fastest(self) -> Result | None:
        best = None
        for result in self._report.results:
            usable = result.tokens_per_s and not result.problem and self._is_as_asked(result.candidate)
            if usable and (best is None or _MIN_GAIN * self._seconds_with(result) < self._seconds_with(best)):
                best = result
        return best

    def _explain_losers(self, best: Result) -> None:
        assert best.tokens_per_s
        for index, result in enumerate(self._report.results):
            if result.tokens_per_s and not result.problem and result is not best:
                if not self._is_as_asked(result.candidate):
                    problem = "not what was asked for"
                elif result.tokens_per_s <= best.tokens_per_s:
                    problem = "slower"
                elif result.tokens_per_s > _MIN_GAIN * best.tokens_per_s and result.compile_seconds:
                    problem = f"the run is too short to repay {result.compile_seconds:.0f} s of compiling"
                else:
                    problem = "hardly faster"
                self._report.results[index] = replace(result, problem=problem)

    def _largest_micro_batch(self, candidate: Candidate) -> int:
        probe = self._probe(candidate, self._longest_timeout)
        key = f"{candidate}: {probe}"
        if key not in self._cached.micro_tokens:
            self._cached.micro_tokens[key] = probe.largest_size()
        return self._cached.micro_tokens[key]

    def _probe(self, candidate: Candidate, timeout: float) -> MicroBatchProbe:
        return MicroBatchProbe(self._workload, self._hardware_for(candidate), self._ranks.count, self._worker, timeout)

    def _hardware_for(self, candidate: Candidate) -> Hardware:
        return self._hardware.with_settings(**asdict(candidate))

    def _is_as_asked(self, candidate: Candidate) -> bool:
        return all(self._asked[key] in ("auto", value) for key, value in asdict(candidate).items())

    def _run_seconds(self) -> float:
        """What is left of the run, at the best speed so far."""
        train = self._workload.config.train
        if train.minutes:
            return 60 * train.minutes
        return (train.steps - self._workload.first_step) * train.batch_tokens / self._best_speed()

    def _seconds_with(self, result: Result) -> float:
        assert result.tokens_per_s
        return result.compile_seconds + self._run_seconds() * self._best_speed() / result.tokens_per_s

    def _best_speed(self) -> float:
        return max(each.tokens_per_s or 1.0 for each in self._report.results)

    def _fail(self, message: str) -> NoReturn:
        raise SeqloomError(f"{message}\n\n{self._report}" if self._report.results else message) from None


def _find(candidate: Candidate, results: list[Result]) -> Result | None:
    return next((each for each in results if each.candidate == candidate), None)
