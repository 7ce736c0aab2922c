from ipamgc.cli.main import main

main(prog_name="ipamgc")
