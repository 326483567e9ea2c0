# `docker build .` makes the broker's image. The stages `producer` and `consumer` are clients for compose.yaml.
# The base must be Debian 12 or later, or like it.
ARG BASE=debian:12-slim

FROM $BASE AS build
WORKDIR /src
COPY deploy/install-packages deploy/
RUN deploy/install-packages build python package
COPY . .
ARG BUILD_TYPE=Release
# One build gives both the Python package and the .deb, which says what the programs need at run time.
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --quiet --no-cache-dir nanobind==3.1.0 numpy tqdm wrapt \
 && cmake -B /build -G Ninja -DCMAKE_BUILD_TYPE=$BUILD_TYPE \
      -DTENSORBUS_BUILD_PYTHON=ON -DPython_EXECUTABLE=/opt/venv/bin/python \
 && cmake --build /build --parallel "$(nproc)" && cpack --config /build/CPackConfig.cmake -B /packages \
 && cmake --install /build && c++ -std=c++20 -O2 tests/compose/producer.cpp -ltensorbus -o /build/producer \
 && cp --recursive --dereference /build/python/* /opt/venv/lib/python3*/site-packages/

FROM $BASE AS installed
COPY --from=build /packages/*.deb /tmp/
RUN apt-get update -qq && apt-get install -qq --no-install-recommends /tmp/*.deb >/dev/null \
 && rm -r /tmp/*.deb /var/lib/apt/lists/* \
 && install --directory --owner 10001 --group 10001 /run/tensorbus
ENV TENSORBUS_SOCKET=/run/tensorbus/bus.sock

FROM installed AS producer
COPY --from=build /build/producer /usr/local/bin/
USER 10001:10001
CMD ["producer"]

FROM installed AS consumer
RUN apt-get update -qq && apt-get install -qq --no-install-recommends python3 >/dev/null && rm -r /var/lib/apt/lists/*
COPY --from=build /opt/venv /opt/venv
COPY tests/compose/consumer.py /opt/
USER 10001:10001
CMD ["/opt/venv/bin/python", "/opt/consumer.py"]

FROM installed AS broker
# A client may be any user that is in this group.
ENV TENSORBUS_GROUP=10001
USER 10001:10001
VOLUME /run/tensorbus
HEALTHCHECK --interval=5s --timeout=15s CMD ["tensorbus", "stats"]
ENTRYPOINT ["tensorbusd"]
