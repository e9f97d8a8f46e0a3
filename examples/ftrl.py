"""Online logistic regression on hashed features, with FTRL. Run it with `python examples/ftrl.py`.

The weights are a table of four million rows that the server creates and keeps. Each batch pulls the few rows that
its features hash to, and pushes a gradient for just those. The clicks are simulated, so the best loss is known.
"""

import zlib
from collections.abc import Iterator

import numpy as np

import optstep

BUCKET_COUNT = 2**22
BATCH_COUNT, BATCH_SIZE, REPORT_INTERVAL = 300, 256, 50
# The cardinality of each field of an impression. The last two do not affect clicks.
FIELDS = {"site": 100, "advert": 200, "hour": 24, "browser": 500, "visitor": 1_000_000}


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def compute_log_loss(predicted: np.ndarray, clicked: np.ndarray) -> float:
    return float(-np.log(np.where(clicked, predicted, 1 - predicted)).mean())


def generate_impressions() -> Iterator[tuple[list[list[str]], np.ndarray, np.ndarray]]:
    """Yield batches of the impressions' features, click labels and true click probabilities."""
    rng = np.random.default_rng(0)
    effects = {field: rng.normal(size=FIELDS[field]) for field in ("site", "advert", "hour")}
    for _ in range(BATCH_COUNT):
        values = {field: rng.integers(count, size=BATCH_SIZE) for field, count in FIELDS.items()}
        click_probability = sigmoid(sum(effect[values[field]] for field, effect in effects.items()) - 1)
        features = [["bias", *(f"{field}={values[field][i]}" for field in FIELDS)] for i in range(BATCH_SIZE)]
        yield features, rng.random(BATCH_SIZE) < click_probability, click_probability


def hash_features(features: list[list[str]]) -> np.ndarray:
    # The built-in hash() is randomized per process, so workers would compute different rows.
    return np.array(
        [[zlib.crc32(feature.encode()) % BUCKET_COUNT for feature in impression] for impression in features]
    )


def main() -> None:
    with optstep.local() as client:
        table = {"weights": optstep.Normal(BUCKET_COUNT, std=0)}
        session = client.create_session("clicks", table, optstep.Ftrl(0.5, l1=2.0, beta=1.0))
        losses, seen_rows = [], set()
        for batch, (features, clicked, click_probability) in enumerate(generate_impressions(), 1):
            rows = hash_features(features)
            predicted = sigmoid(session.pull(rows={"weights": rows})["weights"].sum(axis=1))
            # Each of an impression's features has the same gradient. The server sums those that share a row.
            gradient = np.broadcast_to((predicted - clicked)[:, None], rows.shape)
            session.push({"weights": optstep.Rows(rows, gradient)})

            # Each batch is scored before it is learned from, so this is a held-out loss.
            losses.append((compute_log_loss(predicted, clicked), compute_log_loss(click_probability, clicked)))
            seen_rows.update(rows.flat)
            if batch % REPORT_INTERVAL == 0:
                loss, best_loss = np.mean(losses[-REPORT_INTERVAL:], axis=0)
                print(f"{batch * BATCH_SIZE:>6} impressions: log loss {loss:.3f}, best possible {best_loss:.3f}")

        weights = session.pull(rows={"weights": list(seen_rows)})["weights"]
        print(f"{np.count_nonzero(weights)} of the {len(seen_rows)} rows seen are not zero")


if __name__ == "__main__":
    main()
