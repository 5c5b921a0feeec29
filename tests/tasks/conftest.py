import pytest

from pretrain.commands.finetune import FinetuneSettings


@pytest.fixture
def settings(tmp_path):
    """The settings of a task whose files hold this text."""

    def settings(text, suffix=".csv", test=None, **flags):
        paths = tmp_path / f"train{suffix}", tmp_path / f"test{suffix}"
        for path, content in zip(paths, (text, test or text), strict=True):
            path.write_bytes(content.encode())
        return FinetuneSettings(model="any", train=paths[0], test=paths[1], **flags)

    return settings
