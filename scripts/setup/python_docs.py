"""Print the language reference that ships with Python as JSONL: real text, with no download."""

import itertools
import json
import random
from pydoc_data.topics import topics

# Topics quote each other. Repeats would put validation text into the training set.
paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
documents = ["\n\n".join(group) for group in itertools.batched(paragraphs, 8)]
random.Random(0).shuffle(documents)
for document in documents:
    print(json.dumps({"text": document}))
