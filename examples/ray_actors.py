"""Ray actors on one host pass a writable tensor. Ray carries only its ticket, a short string."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorbus


@ray.remote
class Camera:
    def __init__(self) -> None:
        self.bus = tensorbus.connect()

    def capture(self) -> str:
        self.frame = self.bus.zeros((3, 1080, 1920), "uint8").numpy()
        return self.bus.ticket({"frame": self.frame, "red": self.frame[0]})

    def first_pixel(self) -> list[int]:
        return self.frame[:, 0, 0].tolist()


@ray.remote
class Painter:
    def __init__(self, socket: str | None = None) -> None:
        self.bus = tensorbus.connect(socket)

    def paint(self, ticket: str) -> None:
        self.bus.redeem(ticket)["red"][:] = 255


def main() -> None:
    ray.init(include_dashboard=False)
    # A ticket is good only at the broker that issued it, so both actors stay on this host.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    camera, painter = (actor.options(scheduling_strategy=here).remote() for actor in (Camera, Painter))

    ray.get(painter.paint.remote(camera.capture.remote()))
    print(f"the camera's first pixel is now {ray.get(camera.first_pixel.remote())}")


if __name__ == "__main__":
    main()
