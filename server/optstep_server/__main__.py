from optstep_server.cli import main

main(prog_name="optstep")
