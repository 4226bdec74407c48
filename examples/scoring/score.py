"""Score each row of a CSV file with the model in the shared environment."""

import csv
import sys

import model


def main(batch: str, result: str) -> None:
    with open(batch, newline="") as rows, open(result, "w", newline="") as out:
        scores = csv.writer(out, lineterminator="\n")
        scores.writerow(["customer", "churn"])
        for row in csv.DictReader(rows):
            scores.writerow([row["customer"], f"{model.predict(row):.3f}"])


if __name__ == "__main__":
    main(*sys.argv[1:])
