"""Finds the text that is nearest in meaning: python examples/search.py"""

from ferrule import runtime

texts = ["The oven must be hot.", "Trains leave every hour.", "Cats sleep most of the day."]

with runtime.load("sentence-transformers/all-MiniLM-L6-v2") as model:
    scores = model.embed(texts) @ model.embed(["When does the railway run?"])[0]

print(texts[scores.argmax()])
