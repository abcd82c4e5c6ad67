"""Fits a tiny radiance field to views of a few spheres, and saves a view that it has not seen beside the truth."""

import argparse
import math
import os
import struct
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import trange

import fastops
from fastops import functional as F

# centre, radius, colour
SPHERES = [
    ((0.0, 0.0, 0.25), 0.45, (0.9, 0.2, 0.1)),
    ((0.55, 0.2, -0.3), 0.3, (0.1, 0.7, 0.2)),
    ((-0.45, -0.3, -0.3), 0.35, (0.1, 0.3, 0.9)),
]
CAMERA_DISTANCE, SCENE_RADIUS = 3.0, 1.0
VIEWS, PIXELS, RAYS, SAMPLES, OCTAVES = 40, 96, 1024, 48, 5


def camera_rays(turn: float, height: float) -> Tensor:
    """[pixels, 2, 3]: the origin and direction of each pixel's ray, for a camera that faces the centre."""
    back = normalize(torch.tensor([math.cos(turn), math.sin(turn), height]), dim=0)
    right = torch.tensor([-math.sin(turn), math.cos(turn), 0])
    across = torch.linspace(-1, 1, PIXELS) * SCENE_RADIUS / CAMERA_DISTANCE
    directions = across[None, :, None] * right - across[:, None, None] * torch.linalg.cross(back, right) - back
    directions = normalize(directions.flatten(0, 1), dim=1)
    return torch.stack([CAMERA_DISTANCE * back.expand_as(directions), directions], 1)


def photograph(rays: Tensor) -> Tensor:
    """Traces the true scene: matte spheres, lit from above, on white."""
    origins, directions = rays.unbind(1)
    colors, nearest = torch.ones_like(origins), torch.full_like(origins[:, :1], math.inf)
    for centre, radius, color in SPHERES:
        offset = origins - rays.new_tensor(centre)
        closest = -(offset * directions).sum(1, keepdim=True)
        distance = closest - (closest**2 - offset.square().sum(1, keepdim=True) + radius**2).sqrt()  # NaN for a miss
        light = 0.65 + 0.35 * (offset + distance * directions)[:, 2:] / radius
        colors = torch.where(distance < nearest, light * rays.new_tensor(color), colors)
        nearest = torch.fmin(nearest, distance)
    return colors


def render(field: torch.nn.Module, rays: Tensor) -> Tensor:
    """In training the samples are jittered, so that the field is fitted between them too."""
    step = rays.new_full((len(rays), SAMPLES), 2 * SCENE_RADIUS / SAMPLES)
    places = torch.arange(SAMPLES, device=rays.device) + (torch.rand_like(step) if field.training else 0.5)
    points = rays[:, None, 0] + (CAMERA_DISTANCE - SCENE_RADIUS + places * step)[..., None] * rays[:, None, 1]
    phases = (points[..., None] * 2 ** torch.arange(1, OCTAVES + 1, device=rays.device)).flatten(2)
    with torch.autocast(rays.device.type, torch.bfloat16, enabled=rays.is_cuda):
        outputs = field(torch.cat([phases.sin(), phases.cos()], 2)).float()
    color, _, opacity, _ = F.volume_render(F.softplus(4 * outputs[..., 0]), F.sigmoid(outputs[..., 1:]), step)
    return color + (1 - opacity[:, None])


def fit(steps: int, device: str) -> torch.nn.Module:
    rays = torch.cat([camera_rays(2.4 * view, 2 * view / VIEWS - 0.8) for view in range(VIEWS)]).to(device)
    colors = photograph(rays)
    field = fastops.nn.NarrowMLP(6 * OCTAVES, 64, 64, 64, 4).to(device)
    optimizer = fastops.optim.Adam(field.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, unit="step"):
        batch = torch.randint(len(rays), (RAYS,), device=device)
        F.mse_loss(render(field, rays[batch]), colors[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return field.eval()


def as_png(image: Tensor) -> bytes:
    """Of [height, width, 3], from 0 to 1."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">2I5B", image.shape[1], image.shape[0], 8, 2, 0, 0, 0)  # 8-bit RGB
    rows = b"".join(b"\0" + row.tobytes() for row in image.clamp(0, 1).mul(255).round().byte().cpu().numpy())
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def main() -> None:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, metavar="PNG", default="radiance_field.png", help="default: %(default)s")
    parser.add_argument("--steps", type=int, metavar="N", default=1000, help="default: %(default)s")
    parser.add_argument("--device", choices=devices, default=devices[0], help="default: %(default)s")
    arguments = parser.parse_args()
    arguments.out = Path(os.path.expanduser(arguments.out))
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.out.is_dir() or not arguments.out.parent.is_dir():
        parser.error("--out must name a file in a folder that exists")

    torch.manual_seed(0)
    field, rays = fit(arguments.steps, arguments.device), camera_rays(-1.0, 0.3).to(arguments.device)
    with torch.no_grad():
        truth, picture = (colors.view(PIXELS, PIXELS, 3) for colors in (photograph(rays), render(field, rays)))
    arguments.out.write_bytes(as_png(torch.cat([truth, picture], 1)))
    print(f"PSNR on a new view: {-10 * math.log10(F.mse_loss(picture, truth)):.1f} dB; saved {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, fastops.BuildError) as error:
        sys.exit(f"radiance_field: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
