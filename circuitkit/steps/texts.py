"""The job that generates texts. They are stored apart from their values, so any metric can read them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from circuitkit.circuits.positions import END
from circuitkit.files import digest
from circuitkit.interventions import INTERVENTIONS
from circuitkit.progress import advance
from circuitkit.prompts.example import Example
from circuitkit.prompts.tokens import Tokens
from circuitkit.steps.job import Done, Job, in_shares
from circuitkit.steps.run import Run
from circuitkit.store import texts as stored
from circuitkit.store.folder import Folder
from circuitkit.study.setting import Setting
from circuitkit.study.texts import Prompted, Texts, circuit_texts, own_texts
from circuitkit.study.wanted import WantedResult

if TYPE_CHECKING:
    from circuitkit.engine.session import Session

FILES_A_JOB = 16
OWN = "texts"  # the name of a job for the unmodified model


class WantedFile(NamedTuple):
    texts: Texts  # with this one of its `files`
    means: str | None


@dataclass(frozen=True)
class Generate(Job):
    """Its `name` is the intervention's. A kill loses at most one file."""

    step = "generate"
    files: dict[str, WantedFile]
    tokens: Tokens
    mean_set: Sequence[Example]  # for the means of units

    def do(self, folder: Folder) -> Done:
        session = None
        for file, wanted in self.files.items():
            texts, block = wanted.texts, wanted.texts.files[file]
            known = {} if self.context.fresh else dict(stored.by_own_key(folder, texts.subject))
            if new := list({one.key: one for one in block if one.key not in known}.values()):
                session = session or self.session()
                known |= self._generated(session, folder, wanted, new)
            rows = ((one.example.row, one.key, known[one.key]) for one in block)
            stored.write_texts(folder, file, texts.key, texts.subject, rows)
            advance(len(block))
        return Done(session.device_name if session else None, also_written=list(self.files))

    def _generated(
        self, session: "Session", folder: Folder, wanted: WantedFile, new: list[Prompted]
    ) -> dict[str, list[str]]:
        from circuitkit.engine.texts.generation import Prompt, generate
        from circuitkit.engine.texts.one_pass import Intervened, WholeModel

        one, decoding = WholeModel(session.splitter([])), self.context.metric.decoding
        if circuit := wanted.texts.circuit:
            replacer = self.replacer(session, folder, wanted.means)
            one = Intervened(session.splitter([circuit], self.mean_set), circuit, replacer, END)
        assert decoding
        draws = {x.key: [Prompt(draw, x.seed) for draw in one.draws(x.example)] for x in new}
        found = iter(generate(one, [x for some in draws.values() for x in some], decoding, self.tokens.stops))
        return {key: [self.tokens.decode(next(found)) for _ in some] for key, some in draws.items()}


def of_result(result: WantedResult) -> list[Texts]:
    generates = result.key and result.setting.task.metric.decoding
    return [circuit_texts(result.setting, result.circuit, result.intervention)] if generates else []


def of_baselines(setting: Setting) -> list[Texts]:
    """Return the unmodified model's texts on the clean prompts, and on the corrupt ones."""
    return [own_texts(setting, side) for side in ("clean", "corrupt")] if setting.task.metric.decoding else []


def are_stored(run: Run, planned: Sequence[Texts]) -> bool:
    return all(run.has("texts", file) for texts in planned for file in texts.files)


def own_jobs(run: Run, settings: Sequence[Setting]) -> Iterator[Generate]:
    for setting in settings:
        yield from _jobs(run, setting, OWN, [WantedFile(texts, None) for texts in of_baselines(setting)])


def circuit_jobs(
    run: Run, setting: Setting, name: str, results: Sequence[WantedResult]
) -> Iterator[Generate]:
    """Those whose means or constants have failed are left out."""
    wanted = [WantedFile(texts, result.means_file) for result in results for texts in of_result(result)]
    yield from _jobs(
        run, setting, name, [x for x in wanted if not x.means or run.has("cache/means", x.means)]
    )


def _jobs(run: Run, setting: Setting, name: str, wanted: Sequence[WantedFile]) -> Iterator[Generate]:
    files = {
        file: one._replace(texts=one.texts._replace(files={file: block}))
        for one in wanted
        for file, block in one.texts.files.items()
        if not run.has("texts", file)
    }
    context, tokens = run.context(setting.model, setting.task), setting.model.card.tokens
    mean_set = setting.means.prompts if setting.means and name != OWN and INTERVENTIONS[name].means else []
    for share in in_shares(list(files), min(FILES_A_JOB, -(-len(files) // run.n_workers))) if files else ():
        size = sum(len(files[file].texts.files[file]) for file in share)
        yield Generate(
            context, name, digest(share), size, {file: files[file] for file in share}, tokens, mean_set
        )
