"""A reply that must fit a pydantic model: python examples/extract.py"""

from pydantic import BaseModel, Field

from ferrule import runtime


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=130)


question = "Ada is 36 years old. Give her name and age as JSON."

with runtime.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0") as model:
    messages = [{"role": "user", "content": question}]
    result = model.chat(messages, json_schema=Person.model_json_schema(), temperature=0)

print(Person.model_validate_json(result.text))
