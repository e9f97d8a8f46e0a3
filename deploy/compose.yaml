# optstep with TLS and a token. docs/container.md describes how to create the three files in secrets/.
name: optstep

services:
  optstep:
    image: optstep
    build: ..
    restart: unless-stopped
    ports:
      - "50051:50051"
      # The data port. Its number must be the same on the host and in the container.
      - "50053:50053"
    environment:
      OPTSTEP_DATA_PORT: "50053"
      OPTSTEP_TLS_CERT: /run/secrets/certificate
      OPTSTEP_TLS_KEY: /run/secrets/key
      OPTSTEP_TOKEN_FILE: /run/secrets/token
    secrets: [certificate, key, token]
    volumes:
      - data:/data
    # The server derives its memory limits from this value.
    mem_limit: 4g
    # On shutdown, calls drain for up to 5 s, and then every session is written to disk.
    stop_grace_period: 1m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  certificate:
    file: secrets/server.crt
  key:
    file: secrets/server.key
  token:
    file: secrets/token

volumes:
  data:
