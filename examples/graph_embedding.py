"""Learns node embeddings from the links of a generated graph, and tests them on links that were held out."""

import argparse
import sys

import torch
from torch import Tensor
from tqdm import trange

import fastops
from fastops import functional as F

COMMUNITIES, LINKS_PER_NODE, WIDTH, HOPS = 16, 8, 32, 2

Csr = tuple[Tensor, Tensor, Tensor]


def generate_links(nodes: int) -> Tensor:
    """[2, links], shuffled. Node i is in community i % COMMUNITIES, and the first few of each are hubs."""
    sources = torch.arange(nodes).repeat(LINKS_PER_NODE)
    ranks = (torch.rand(len(sources)) ** 2 * (nodes // COMMUNITIES)).long()
    strays = torch.rand(len(sources)) < 0.05
    targets = ranks * COMMUNITIES + torch.where(strays, torch.randint_like(sources, nodes), sources) % COMMUNITIES
    links = torch.stack([sources, targets]).sort(0).values.unique(dim=1)  # A twin would leak a held-out link.
    return links[:, torch.randperm(links.shape[1])]


def neighbour_means(links: Tensor, nodes: int) -> Csr:
    """The matrix that averages each node with its neighbours."""
    loops = torch.arange(nodes, device=links.device).expand(2, -1)
    rows, columns = torch.cat([links, links.flip(0), loops], 1)
    order, degrees = rows.argsort(stable=True), rows.bincount()
    return torch.cat([degrees.new_zeros(1), degrees.cumsum(0)]), columns[order], 1 / degrees[rows[order]]


def scores(table: Tensor, means: Csr, links: Tensor) -> Tensor:
    """[2, links]: how alike the ends of each link are, and how alike two random nodes."""
    for _ in range(HOPS):
        table = F.sparse_mm(means, table)
    ends = F.embedding(torch.stack([links, torch.randint_like(links, len(table))], 1), table)
    return F.sum(F.mul(*ends), -1)


def main() -> None:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, metavar="N", default=20_000, help="default: %(default)s")
    parser.add_argument("--steps", type=int, metavar="N", default=50, help="default: %(default)s")
    parser.add_argument("--device", choices=devices, default=devices[0], help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.nodes < 100 or arguments.steps < 1:
        parser.error("--nodes must be at least 100, and --steps at least 1")

    torch.manual_seed(0)
    links = generate_links(arguments.nodes).to(arguments.device)
    held_out, known = links.tensor_split([links.shape[1] // 10], 1)
    means = neighbour_means(known, arguments.nodes)
    print(f"{arguments.nodes:,} nodes and {links.shape[1]:,} links; the largest hub has {means[0].diff().max() - 1:,}")

    table = (torch.randn(arguments.nodes, WIDTH, device=arguments.device) / 10).requires_grad_()
    is_link = table.new_tensor([[1.0], [0.0]]).expand(known.shape)
    optimizer = fastops.optim.Adam([table], lr=0.1)

    def report(when: str) -> None:
        real, random = scores(table.detach(), means, held_out)
        print(f"{when}, a held-out link outscores a random pair {(real > random).float().mean():.1%} of the time")

    report("before training")
    for _ in trange(arguments.steps, unit="step"):
        F.binary_cross_entropy_with_logits(scores(table, means, known), is_link).backward()
        optimizer.step()
        optimizer.zero_grad()
    report("after training")


if __name__ == "__main__":
    try:
        main()
    except fastops.BuildError as error:
        sys.exit(f"graph_embedding: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
