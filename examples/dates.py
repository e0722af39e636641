"""Write train.csv and test.csv: generated dates in five styles, each with its ISO form.

Run `python examples/dates.py`. No day is in both files. docs/finetuning.md trains on them.
"""

import csv
import datetime
import random

STYLES = (
    "{day} {date:%B} {date.year}",
    "{date:%B} {day}, {date.year}",
    "{day} {date:%b} {date.year}",
    "{date:%b}. {day} {date.year}",
    "{date:%d.%m.%Y}",
)
FIRST_DAY, DAYS = datetime.date(1950, 1, 1), 80 * 365
ROWS = {"train.csv": 400, "test.csv": 50}

if __name__ == "__main__":
    generator = random.Random(0)
    offsets = iter(generator.sample(range(DAYS), sum(ROWS.values())))
    for name, count in ROWS.items():
        with open(name, "w", newline="", encoding="utf-8") as file:
            sheet = csv.writer(file)
            sheet.writerow(["Written", "ISO"])
            for _ in range(count):
                date = FIRST_DAY + datetime.timedelta(next(offsets))
                sheet.writerow([generator.choice(STYLES).format(date=date, day=date.day), date.isoformat()])
