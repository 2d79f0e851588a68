# docker build --tag flopledger:0.1.0 .
FROM python:3.13.7-slim-trixie AS build
RUN python -m venv /opt/flopledger
COPY . /source
RUN /opt/flopledger/bin/pip install --no-cache-dir /source

FROM python:3.13.7-slim-trixie
RUN useradd --uid 10001 --user-group --home-dir /var/lib/flopledger flopledger \
    && install --directory --owner 10001 --group 10001 /var/lib/flopledger /var/log/flopledger
COPY --from=build /opt/flopledger /opt/flopledger
ENV PATH=/opt/flopledger/bin:$PATH \
    FLOPLEDGER_STORE=/var/lib/flopledger/store
USER 10001:10001
WORKDIR /var/lib/flopledger
VOLUME /var/lib/flopledger
EXPOSE 4317 4318 8123 8501
ENTRYPOINT ["flopledger"]
CMD ["serve", "--listen", "0.0.0.0"]
