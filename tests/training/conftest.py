import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """With tied embeddings and dropout."""
    from tests.training.support import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def unbroken(llama, tmp_path_factory):
    """A run on one worker that nothing disturbed, and its result."""
    from tests.training.support import make_run, train

    run = make_run(tmp_path_factory.mktemp("unbroken"), llama, checkpoint_every=1, token_samples=2)
    return run, train(run)
