"""The PyTorch reference of the growing search, and of one candidate."""

import torch.nn.functional as F
from session import Optimizer, Session
from torch import Tensor, nn

CLASSES = 10
IMAGE = (3, 32, 32)
Batch = tuple[Tensor, Tensor]


def channels(blocks: int) -> int:
    return 32 << min((blocks - 1) // 3, 3) if blocks else IMAGE[0]


class Block(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels(index), channels(index + 1), 3, padding=1)
        self.norm = nn.BatchNorm2d(channels(index + 1))
        self.is_pooled = index in (1, 4, 7, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm(self.conv(x)), inplace=True)
        return F.max_pool2d(x, 2) if self.is_pooled else x


class Candidate(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*map(Block, range(blocks)))
        self.out = nn.Linear(channels(blocks), CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.out(self.blocks(images).mean((2, 3)))
        return logits


def new_batch(session: Session) -> Batch:
    (size,) = session.sizes("batch")
    images = session.fast_layout(session.normal("images", size, *IMAGE))
    return images, session.labels("classes", CLASSES, size)


def loss_of(candidate: Candidate, batch: Batch) -> Tensor:
    return F.cross_entropy(candidate(batch[0]), batch[1])


def generation(
    session: Session, blocks: int, batch: Batch, population: list[tuple[Candidate, Optimizer]]
) -> None:
    def select(index: int) -> None:
        session.prefix = f"blocks{blocks}.candidate{index}."

    def new(index: int) -> tuple[Candidate, Optimizer]:
        select(index)
        candidate = session.adopt(Candidate(blocks))
        return candidate, session.optimizer("adam", candidate)

    def forward(index: int) -> Tensor:
        select(index)
        return session.forward(lambda: loss_of(population[index][0], batch))

    (size,) = session.sizes("population")
    with session.phase("setup"):
        if session.is_lean:
            population.clear()
        population[:] = [new(index) for index in range(size)]
    losses = [] if session.is_lean else [forward(index) for index in range(size)]
    for index, (candidate, optimizer) in enumerate(population):
        losses = losses or [forward(index)]
        select(index)
        session.backward(losses)
        session.update(optimizer, candidate)


def search(session: Session) -> None:
    first, last = session.sizes("from", "to")
    orders = {"fresh": range(last, last + 1), "shrinking": range(last, first - 1, -1)}
    with session.phase("setup"):
        validation = [session.normal("validation", 16, *IMAGE)] if session.variant == "kept" else []
        batches = [new_batch(session)]
    population: list[tuple[Candidate, Optimizer]] = []
    kept_outputs: list[Tensor] = []
    for blocks in orders.get(session.variant, range(first, last + 1)):
        with session.step():
            generation(session, blocks, batches[0], population)
            if validation:
                with session.phase("optimizer"):
                    kept_outputs += [candidate(validation[0]) for candidate, _ in population]
    session.finish("adam", population, kept_outputs, batches, validation)


def train(session: Session) -> None:
    if "population" in session.settings:
        search(session)
    else:
        (blocks,) = session.sizes("blocks")
        session.train("adam", lambda: (Candidate(blocks), new_batch(session)), loss_of)
