# From the repository's root: docker build --file deploy/Dockerfile --tag warmgate .
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/warmgate \
    && /opt/warmgate/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.13-slim
COPY --from=build /opt/warmgate /opt/warmgate
ENV PATH=/opt/warmgate/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["warmgate"]
CMD ["serve", "--host", "0.0.0.0"]
