"""The predicted population as it moves over the data, as an animated PNG."""

import io

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from snapsde import Fit
from snapsde_dashboards.images import COLOURS, GREY, literal
from snapsde_dashboards.plane import Plane

FRAMES, PATHS, BINS = 24, 800, 40
MOST_SNAPSHOTS = 12
MOVING, RESTING = 110, 900
"""Milliseconds for a frame, and for one at a snapshot."""
DPI = 90


def images(fit: Fit, plane: Plane) -> dict[str, bytes]:
    """It rests at each snapshot, whose cells then stand out."""
    seen = np.unique(plane.times)
    seen = seen[np.linspace(0, len(seen) - 1, min(len(seen), MOST_SNAPSHOTS)).round().astype(int)]
    start = max(seen[0], min(fit.findings.times[k] for k in fit.snapshots))
    times = np.unique(np.r_[seen, np.interp(np.linspace(0, len(seen) - 1, FRAMES), range(len(seen)), seen)])
    times = times[(times >= start) & (np.isin(times, seen) | (abs(times[:, None] - seen).min(1) > 1e-6 * np.ptp(seen)))]
    clouds = fit.population(times.tolist(), PATHS, 0, rough=True)
    flat, (low, high) = plane.points.shape[1] == 1, plane.limits
    canvas = FigureCanvasAgg(figure := Figure(figsize=(6.6, 3.8 if flat else 5.8), dpi=DPI, layout="constrained"))
    if flat:
        edges = np.linspace(low[1], high[1], BINS + 1)
        edges = np.arange(np.floor(low[1]), high[1] + 1) - 0.5 if fit.dynamics.frame.counts else edges
        shown = [
            [np.histogram(x, edges)[0] / max(len(x), 1) for x in own]
            for own in (clouds, [plane.points[plane.times == t] for t in times])
        ]
        plot = figure.add_subplot(xlabel=literal(fit.columns[0]), ylabel="share", ylim=(0, 1.1 * np.max(shown)))
        data = plot.stairs(shown[1][0], edges, fill=True, color=GREY, label="the snapshot")
        model = plot.stairs(shown[0][0], edges, color=COLOURS[1], linewidth=2, label="predicted")
        setters = model.set_data, data.set_data
    else:
        shown = [[plane(x) for x in clouds], [plane.places[plane.times == t][:PATHS] for t in times]]
        plot = plane.plot(figure)
        plot.plot(*plane.places.T, ".", color=GREY, markersize=2.5, label="all the data", scalex=False, scaley=False)
        data = plot.scatter([], [], s=9, color=COLOURS[0], linewidths=0, label="the snapshot")  # type: ignore[assignment]
        model = plot.scatter([], [], s=7, color=COLOURS[1], linewidths=0, label="predicted")  # type: ignore[assignment]
        setters = model.set_offsets, data.set_offsets  # type: ignore[attr-defined]
    figure.legend(loc="outside lower center", ncols=3, frameon=False, markerscale=2)
    moving = data, model, plot.set_title("t")
    for artist in moving:
        artist.set_animated(True)
    moving[2].set_text(" ")
    canvas.draw()
    background, frames = canvas.copy_from_bbox(figure.bbox), []
    for t, *values in zip(times, *shown, strict=True):
        canvas.restore_region(background)
        moving[2].set_text(f"t = {t:.3g}")
        for setter, own in zip(setters, values, strict=True):
            setter(own)
        for artist in moving:
            plot.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    palette = frames[0].quantize(48, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations, buffer = np.where(np.isin(times, seen), RESTING, MOVING).tolist(), io.BytesIO()
    first.save(buffer, "png", save_all=True, append_images=rest, duration=durations, loop=0)
    return {f"The predicted population, moving over the data{plane.words}": buffer.getvalue()}
