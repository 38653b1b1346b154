"""`fairseq-train` as it starts on a machine with two GPUs, where it spawns its ranks itself."""

from unittest.mock import patch

from fairseq_cli.train import cli_main

if __name__ == "__main__":
    with patch("torch.cuda.device_count", lambda: 2):
        cli_main()
