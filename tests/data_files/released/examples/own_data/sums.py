"""A dataset of your own: additions, of which only the answer is learnt. From this folder:

launch data=tokens data._target_=sums.Sums data.args.below=20 data.seq_len=12 train.steps=5 parallel.dp=2
"""


class Sums:
    def __init__(self, below: int) -> None:
        self.below = below

    def __len__(self) -> int:
        return self.below**2

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        left, right = divmod(index, self.below)
        question, answer = list(f"{left}+{right}=".encode()), list(f"{left + right:02};".encode())
        return {"input_ids": question + answer, "labels": [-100] * len(question) + answer}
