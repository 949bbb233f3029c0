"""Make up a log of clicks: python make_log.py clicks.jsonl"""

import json
import math
import random
import sys

ROWS, USERS, ITEMS, TAGS = 20_000, 400, 300, 50

chance = random.Random(0)
users = {chance.getrandbits(64): chance.gauss(0, 1) for _ in range(USERS)}
items = {f"item-{number}": chance.gauss(0, 1) for number in range(ITEMS)}
tags = {number: chance.gauss(0, 1) for number in range(1, TAGS)}

with open(sys.argv[1], "w") as file:  # noqa: PTH123
    for _ in range(ROWS):
        user, item = chance.choice(list(users)), chance.choice(list(items))
        its_tags, price = chance.sample(list(tags), chance.randint(0, 3)), chance.expovariate(1)
        logit = users[user] + items[item] + sum(tags[tag] for tag in its_tags) / 2 - price / 2
        label = int(chance.random() < 1 / (1 + math.exp(-logit)))
        dense = [round(price, 2), len(its_tags)]
        print(json.dumps({"label": label, "user": [user], "item": [item], "tags": its_tags, "dense": dense}), file=file)
