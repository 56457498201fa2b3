"""The command init, which writes a study to edit."""

import csv
import io
import json
from argparse import Namespace
from pathlib import Path

from circuitkit import data
from circuitkit.circuits.formats import MAX_BYTES, read_graph
from circuitkit.circuits.traced import Traced
from circuitkit.circuits.units import EVERY_MLP, Dictionary, transcoders_of
from circuitkit.cli.files import output_file
from circuitkit.errors import InputError, at
from circuitkit.files import read_bytes, write_bytes
from circuitkit.models.fitting import model_named_by
from circuitkit.models.locate import repository_of
from circuitkit.models.transcoder_files import config_of

_AROUND_GRAPH = """\
# Paths start from this file's folder. `circuitkit check study.yaml` shows how it is read.
model: {model}
# Add prompts of {n_tokens} tokens, counting BOS. For F, add the columns `corrupt` and `incorrect` too.
task: {task}
circuits:
  - path: {file}
    transcoders: {transcoders}
    # Remove a `#` to ask for more:
    # positions: false      # keep each feature at every token, for prompts of other lengths
    # nodes: [20, 100]      # keep only the most influential nodes
    # pins: "https://..."   # keep only the nodes that are pinned in a Neuronpedia URL
"""


def init(arguments: Namespace) -> None:
    if not arguments.graph and (arguments.transcoders or arguments.model):
        raise InputError("`--transcoders` and `--model` are for an attribution graph. Add `--from`.")
    folder = Path(arguments.folder).expanduser()
    files = _around_graph(arguments) if arguments.graph else _starter()
    targets = {output_file(str(folder / name)): content for name, content in files.items()}
    for target in targets:
        if target.exists():
            raise InputError(f"{target} exists, and would be overwritten. Choose another folder.")
    for target, content in targets.items():
        write_bytes(target, content)
        print(f"Wrote {target}")
    print(f"Next: circuitkit run {folder / 'study.yaml'}")


def _starter() -> dict[str, bytes]:
    starter = data.FOLDER / "starter"
    return {str(x.relative_to(starter)): x.read_bytes() for x in sorted(starter.rglob("*")) if x.is_file()}


def _around_graph(arguments: Namespace) -> dict[str, bytes]:
    """The study has a copy of the graph, and names the transcoders where they are."""
    path = Path(arguments.graph).expanduser()
    graph = read_graph(path)
    with at(path):
        if not graph.traced:
            raise InputError("this is no attribution graph. Give the JSON of circuit-tracer or Neuronpedia.")
        given = transcoders_of(arguments.transcoders) if arguments.transcoders else graph.dictionaries
        if EVERY_MLP not in given:
            raise InputError("the graph does not name its transcoders. Give them with `--transcoders`.")
        transcoders, prompts = given[EVERY_MLP].starting_at(Path.cwd()), _prompts(graph.traced)
        model = _model(arguments.model, graph.traced, transcoders)
    texts = {"model": model, "transcoders": str(transcoders), "file": f"circuits/{path.name}"}
    quoted = {key: json.dumps(text, ensure_ascii=False) for key, text in texts.items()}
    study = _AROUND_GRAPH.format(n_tokens=graph.traced.n_tokens, task=_task(graph.traced), **quoted)
    return {"study.yaml": study.encode(), "prompts.csv": prompts, texts["file"]: read_bytes(path, MAX_BYTES)}


def _task(traced: Traced) -> str:
    """A study would move or add a space that the graph's own tokens do not have there."""
    is_as_usual = (traced.answer or "").startswith(" ") and not traced.prompt.endswith(" ")
    return (
        "prompts.csv" if is_as_usual else "{path: prompts.csv, literal_answers: true}  # spaces are as typed"
    )


def _model(given: str | None, traced: Traced, transcoders: Dictionary) -> str:
    if given and Path(given).expanduser().is_dir():
        return str(Path(given).expanduser().absolute())
    with at(f"the transcoders {transcoders}"):
        name = given or model_named_by(traced) or config_of(transcoders).model
    if not name:
        raise InputError("neither the graph nor its transcoders name a model. Give it with `--model`.")
    return repository_of(name)


def _prompts(traced: Traced) -> bytes:
    if traced.answer is None:
        raise InputError("the graph has no logit node that names its token. Write the study by hand.")
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerows([("clean", "correct"), (traced.prompt, traced.answer)])
    return text.getvalue().encode()
