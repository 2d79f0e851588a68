"""OTLP over gRPC."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from flopledger.ingest.otlp.receiver import (
    MAX_BODY_BYTES,
    MAX_REQUESTS,
    Receiver,
    RefusalError,
    Signal,
)

# RESOURCE_EXHAUSTED is not retried without further detail, so overload is UNAVAILABLE too.
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.so_reuseport", 0),  # or a second service would silently share the port
)


def grpc_server(receiver: Receiver) -> grpc.Server:
    """It has no port yet."""
    # Spare threads turn away what is over the limit, rather than leave it queueing.
    threads = ThreadPoolExecutor(MAX_REQUESTS + 4, thread_name_prefix="grpc")
    handlers = [_handler(receiver, signal) for signal in receiver.signals]
    return grpc.server(threads, handlers, options=_OPTIONS)


def _handler(receiver: Receiver, signal: Signal) -> grpc.GenericRpcHandler:
    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            receiver.authorise(str(dict(context.invocation_metadata()).get("authorization", "")))
            with receiver.admitted() as hold:
                hold(len(body))
                exported = receiver.export(signal, body)
                if mended := receiver.mended(signal, body, exported):
                    exported = receiver.export(signal, mended)
                return receiver.answer(signal, exported).SerializeToString()
        except RefusalError as error:
            receiver.count(error)
            code, cause = _CODES.get(error.status, grpc.StatusCode.UNAVAILABLE), str(error)
        return context.abort(code, cause)

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Export": grpc.unary_unary_rpc_method_handler(export)
    }
    return grpc.method_handlers_generic_handler(signal.service, methods)
