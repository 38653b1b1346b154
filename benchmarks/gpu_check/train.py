"""`fairseq-train`, from a fairseq that is only on the path. It ends by printing its peak memory."""

import resource

import torch

import _fairseq_ext_hook  # noqa: F401


def main() -> None:
    from fairseq_cli.train import cli_main

    # The trainer would forget the peak after each update.
    vars(torch.cuda)["reset_peak_memory_stats"] = lambda *_: None
    cli_main()
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak bytes: {torch.cuda.max_memory_allocated() or on_host}")


if __name__ == "__main__":
    main()
