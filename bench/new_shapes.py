"""Times examples/generate.py on a prompt of a new length, beside one of a length that it has seen."""

import statistics
import time

from contest import arguments, example

checkpoints, generate = example("checkpoints"), example("generate")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=generate.DEFAULT_MODEL)
    args = parser.parse_args()
    generate.fuelcpu.set_num_threads(args.threads)
    for format in (None, "q4_0"):
        model = generate.Llama(checkpoints.load(args.model), 256, format)

        def seconds(length: int) -> float:
            start = time.perf_counter()
            model.logits(range(100, 100 + length), 0)  # noqa: B023
            return time.perf_counter() - start

        print(f"{format or 'as stored'}: the first call takes {seconds(3) * 1e3:.0f} ms")
        for lengths in (range(4, 12), range(12, 28), range(28, 44), range(120, 136)):
            runs = [[seconds(length) for _ in range(5)] for length in lengths]
            known = [statistics.median(run[2:]) for run in runs]
            first, second = (statistics.median(x[at] / y for x, y in zip(runs, known, strict=True)) for at in (0, 1))
            print(
                f"  {lengths[0]} to {lengths[-1]} tokens: {statistics.median(known) * 1e3:.1f} ms when known,", end=" "
            )
            print(f"{first:.2f}x that at first sight, {second:.2f}x at the second")


if __name__ == "__main__":
    main()
