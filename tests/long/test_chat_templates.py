"""`prepare` on every chat template that `trl` ships. Run it with `-s` to see the counts."""

import collections

import chat_templates


def test_every_template_gives_the_tokens_of_transformers_and_the_assistants_targets(tmp_path):
    counts = collections.Counter()
    for name in chat_templates.NAMES:
        counts += chat_templates.check_template(name, tmp_path)
    print(f"{len(chat_templates.NAMES)} templates: {dict(counts)}")
    assert len(chat_templates.NAMES) >= 220
    assert counts.total() == len(chat_templates.NAMES) * len(chat_templates.RECORDS)
