import functools

import pytest

from bmc_platform.data.templates import load_tokenizer
from tests.data import vocabularies


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """`base_model(kind)`: a folder with a tokenizer, and neither a template nor weights."""
    return functools.cache(
        lambda kind="byte_level": str(vocabularies.save(kind, tmp_path_factory.mktemp(kind)))
    )


@pytest.fixture(scope="session")
def template_file(tmp_path_factory):
    @functools.cache
    def write(family_or_source):
        if family_or_source == "instruction":
            return family_or_source
        path = tmp_path_factory.mktemp("template") / "chat.jinja"
        path.write_text(vocabularies.TEMPLATES.get(family_or_source, family_or_source))
        return str(path)

    return write


@pytest.fixture(scope="session")
def tokenizer_of(base_model, template_file):
    return functools.cache(lambda kind, family: load_tokenizer(base_model(kind), template_file(family)))


@pytest.fixture(scope="session")
def chatml(base_model, template_file):
    """The settings that name a model."""
    return {"model": base_model(), "template": template_file("chatml")}
