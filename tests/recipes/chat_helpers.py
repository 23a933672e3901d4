"""Small templates, each with one habit of real ones, and chats to give them."""

import json

import tokenizers
import transformers

_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\nBODY<|end|>\n{% endfor %}"
_ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
PLAIN = _TURNS.replace("BODY", "{{ m.content }}") + _ASK
MARKED = PLAIN.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}\n",
)
DROPS_OLD_REASONING = _TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}") + _ASK
OPENS_REASONING = _TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}") + _ASK.replace("\n", "\n<think>")
MOVES_THE_SYSTEM_TURN = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content + ' ' if loop.last }}{{ m.content }}]"
    "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
).replace("messages[1:]", "messages if m.role != 'system'")
NO_END_TOKEN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + PLAIN.replace(
    "{{ m.content }}", "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
)
WANTS_PARTS = PLAIN.replace("m.content", "m.content[0].text")
DATED = "{{ strftime_now('%Y %f') }}" + PLAIN


def byte_tokenizer(template=PLAIN):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|eos|>")
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def dialogue(*texts):
    return [turn(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
