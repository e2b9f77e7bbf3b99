"""A gRPC client that knows a job's services only through their reflection."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)


class _WithToken(grpc.StreamStreamClientInterceptor):
    def __init__(self, metadata: list[tuple[str, str]]) -> None:
        self._metadata = metadata

    def intercept_stream_stream(self, continuation: Any, details: Any, requests: Any) -> Any:
        return continuation(details._replace(metadata=self._metadata), requests)


class Client:
    """Of the run's coordinator, or of the worker at `address`."""

    def __init__(self, out: Path, address: str | None = None) -> None:
        job = json.loads((out / "job.json").read_text())
        address = address or job["address"]
        options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0)]
        if "certificate" in job:
            trust = grpc.ssl_channel_credentials((out / "tls.crt").read_bytes())
            options.append(("grpc.ssl_target_name_override", "shardwright"))
            self.channel = grpc.secure_channel(address, trust, options)
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.metadata = [("authorization", "Bearer " + job["token"])]
        reflection = grpc.intercept_channel(self.channel, _WithToken(self.metadata))
        database = ProtoReflectionDescriptorDatabase(reflection)
        pool = descriptor_pool.DescriptorPool(database)
        services = map(pool.FindServiceByName, database.get_services())
        self.methods = {
            f"/{service.full_name}/{method.name}": method
            for service in services
            for method in service.methods
        }

    def call(self, name: str, **fields: object) -> Any:
        return self.method(name)(**fields)

    def method(self, name: str) -> Callable[..., Any]:
        """It takes the request's fields, and gives the answer or a stream of them."""
        (path,) = (path for path in self.methods if path.endswith("/" + name))
        method = self.methods[path]
        request = message_factory.GetMessageClass(method.input_type)
        answer = message_factory.GetMessageClass(method.output_type)
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        stub = kind(path, request.SerializeToString, answer.FromString)
        return lambda **fields: stub(request(**fields), metadata=self.metadata, timeout=120)
