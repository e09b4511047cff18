import numpy as np
import simplejpeg
from support import write


def make(folder):
    rng = np.random.default_rng(0)

    def camera():
        files = [simplejpeg.encode_jpeg(frame) for frame in rng.integers(256, size=(12, 48, 64, 3), dtype="u1")]
        return np.array([np.frombuffer(file.ljust(max(map(len, files)), b"\0"), "u1") for file in files])

    demos = {}
    for number in range(2):
        cameras = {f"observations/images/{name}": camera() for name in ("top", "wrist")}
        attrs = {"compress": True, "success": number == 0}
        write(folder / f"aloha/episode_{number}.hdf5", cameras | {"action": rng.random((12, 14))}, attrs)
        demos[f"data/demo_{number}/obs/agentview_image"] = rng.integers(256, size=(5, 84, 84, 3), dtype="u1")
        demos[f"data/demo_{number}/actions"] = rng.random((5, 7))
        image = rng.integers(1000, size=(70 + number, 64, 80), dtype="i2")
        write(folder / f"ct/case_{number}.h5", {"image": image, "label": (image > 990).astype("u1")})
    write(folder / "lift.hdf5", demos)
