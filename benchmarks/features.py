"""A feature study from end to end, on a small dictionary that this trains for Pythia-70m with sae-lens."""

from pathlib import Path

import torch
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata

from benchmarks import gpt2
from benchmarks.command import circuitkit, run_study, working_folder
from benchmarks.measure import alone, print_table
from circuitkit import Store
from circuitkit.engine import dense
from circuitkit.engine.layout import Layout

MODEL, LAYER, WIDTH, ACTIVE, STEPS, SIZES = "EleutherAI/pythia-70m", 2, 1024, 16, 1000, [2, 5, 10, 20, 50]
_SCORES = """
SELECT n_nodes - n_background AS size, s.faithfulness, random_mean, with_errors, without_errors
FROM scores s JOIN controls USING (circuit) JOIN error_nodes USING (circuit) ORDER BY size
"""


def streams(task: str) -> torch.Tensor:
    """[row, d_model], on other prompts than the study's seed gives."""
    weights, examples, _ = gpt2.load(model=MODEL, task=task, circuits=[], n_examples=600, seed=1)
    layout = Layout(examples, weights.device)
    layers = dense.clean_run(weights, layout)
    return next(run.out for number, run in enumerate(layers) if number == LAYER)


def train(folder: Path) -> None:
    every = [streams(task) for task in ("subject-verb", "ioi")]
    torch.manual_seed(0)
    metadata = SAEMetadata(model_name=MODEL, hook_name=f"blocks.{LAYER}.hook_resid_post")
    sae = TopKSAE(TopKSAEConfig(every[0].shape[1], WIDTH, k=ACTIVE, metadata=metadata))
    sae.W_enc.data, sae.b_dec.data = sae.W_dec.data.T.contiguous(), torch.cat(every).median(0).values
    adam = torch.optim.Adam(sae.parameters(), 1e-3)
    for _ in range(STEPS):
        batch = torch.cat([rows[torch.randint(len(rows), [128])] for rows in every])
        adam.zero_grad()
        (sae(batch) - batch).square().mean().backward()
        adam.step()
    sae.save_model(folder)


def main() -> None:
    entry = {"discover": "eap-ig", "dictionaries": {f"r{LAYER}": "dictionary"}, "nodes": SIZES}
    study = {"model": MODEL, "task": "subject-verb", "circuits": [entry], "interventions": "patching"}
    with working_folder(__doc__) as folder:
        if not (folder / "dictionary").exists():
            alone(train, folder / "dictionary")
        run_study(folder, "features", study | {"controls": {"random": 5}, "n_examples": 128})
        circuitkit("report", "--store", folder / "features", "--html", folder / "features.html")
        store = Store(folder / "features")
        print_table("F", ["units", "F", "random", "with errors", "without"], store.sql(_SCORES).fetchall())
        print(store.sql("SELECT DISTINCT site, explained, n_active FROM dictionaries"))
        print(
            store.sql(
                f"SELECT unit, tokens, promotes FROM units WHERE circuit LIKE '%-{SIZES[1]}'"
            ).fetchall()
        )


if __name__ == "__main__":
    main()
