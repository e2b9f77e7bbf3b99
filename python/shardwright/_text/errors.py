"""The refusal of one record."""


class BadRecordError(ValueError):
    """What is wrong with the record that was read last."""


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError("it is not UTF-8 text") from error
    return text
