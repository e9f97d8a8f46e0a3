"""The image, run with a read-only root file system and no capabilities."""

import contextlib

from testcontainers.core.container import DockerContainer

import optstep
from tests.support.polling import wait_until
from tests.support.ports import find_free_ports

IMAGE = "optstep:test"


def has_bridge(engine):
    """An engine without a bridge network cannot publish ports, so its containers use the host's loopback."""
    return any(network.name == "bridge" for network in engine.networks.list())


class ServerContainer:
    """`optstep serve` with these flags. `options` are those of the Docker SDK's `containers.run`."""

    def __init__(self, engine, *flags, env=None, volumes=None, **options):
        (port,) = find_free_ports(1)
        self.address = f"127.0.0.1:{port}"
        self._container = container = DockerContainer(IMAGE, command=["serve", *flags], env=dict(env or {}))
        for source, target in (volumes or {}).items():
            container.with_volume_mapping(source, target, "rw")
        if "network" not in options:
            if has_bridge(engine):
                container.ports["50051/tcp"] = ("127.0.0.1", port)
            else:
                options["network"] = "host"
                container.with_env("OPTSTEP_LISTEN", self.address)
        container.with_kwargs(read_only=True, cap_drop=["ALL"], security_opt=["no-new-privileges"], **options)

    @property
    def docker(self):
        """The SDK's container, up to date."""
        container = self._container.get_wrapped_container()
        container.reload()
        return container

    def wait_for_condition(self, condition):
        """Wait until `condition()` is true. Raise with the log if the container exits first or the wait times out."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: condition() or self.docker.status == "exited")
        if not condition():
            raise RuntimeError(f"the container is {self.docker.status}:\n{self.read_log()}")

    def read_log(self):
        return self.docker.logs().decode()

    def run_command(self, *command):
        status, output = self.docker.exec_run(command)
        assert status == 0, output
        return output.decode()

    def connect(self, **options):
        return optstep.connect(self.address, **options)

    def start(self):
        self._container.start()
        self.wait_for_condition(lambda: "is listening on" in self.read_log())
        return self

    def remove(self):
        self._container.stop()
